// One function for each chart class of figures/charts.py. It takes the description, the visible rows and the width.
// It returns `options` for Observable Plot, the `legend` entries, and `targets`: the rows that the cursor can visit,
// grouped into the lines that the up and down keys switch between. `describe` gives a row's tooltip.

const GRAY = "#555555";
const SELECTED_LAYER_ENTRY = { name: "Selected layer", color: "#ee7733", isBand: true };
const SERIES_SYMBOLS = ["circle", "square", "triangle", "cross", "diamond", "star", "wye"];
const POINT_SYMBOLS = ["star", "triangle", "square", "diamond"];
const DASHES = [null, "6,3", "2,2"];
const CHARACTER_WIDTH = 7; // In pixels, at the charts' font size.
const MAX_TOOLTIP_SERIES = 8;
const MAX_MARKED_POINTS = 100; // A curve with more points has no markers.

const cycle = (values, index) => values[index % values.length];
const truncate = (text, length) => (text.length > length ? `${text.slice(0, length - 1)}…` : text);
const formatValue = (value, format) => (typeof value === "number" ? d3.format(format)(value) : (value ?? "–"));
const getTickFormat = (format) => (format.endsWith("%") ? "~%" : undefined);
const getLabelWidth = (labels, maxWidth) => Math.min(maxWidth, CHARACTER_WIDTH * d3.max(labels, (label) => `${label}`.length));

/** Format the value in `column` of `row`, with its interval. */
function formatEstimate(chart, row, column) {
  const format = (value) => formatValue(value, chart.value_format);
  if (row.low == null) return format(row[column]);
  const interval = `${format(row.low)} to ${format(row.high)}`;
  return row[column] == null ? interval : `${format(row[column])} (${interval})`;
}

function formatDetails(chart, row) {
  return chart.details.filter((name) => row[name] != null).map((name) => `${name}: ${formatValue(row[name], "~g")}`);
}

/** Group `rows` by series, and assign each series its style. */
function splitSeries(chart, rows) {
  return d3.groups(rows, (row) => row.series ?? "").map(([name, rows], order) => {
    const index = Object.hasOwn(chart.styles, name) ? chart.styles[name] : order;
    const round = Math.floor(index / chart.colors.length);
    const style = { color: cycle(chart.colors, index), symbol: cycle(SERIES_SYMBOLS, index), dash: cycle(DASHES, round) };
    return { name: `${name}`, rows, index, round, ...style };
  });
}

function getBaselines(chart) {
  return Object.entries(chart.baselines).map(([name, value], index) => {
    const [color, dashes] = cycle(chart.baseline_styles, index);
    const text = `${name}: ${formatValue(value, chart.value_format)}`;
    return { name, text, value, color, dash: dashes.map((length) => 1.5 * length).join(), hasLine: true };
  });
}

const getStroke = ({ color, dash }) => ({ stroke: color, strokeDasharray: dash, strokeWidth: 1.3 });

function buildLineChart(chart, rows, width) {
  const { x, y } = chart;
  const series = splitSeries(chart, rows);
  for (const curve of series) {
    curve.isBand = curve.rows.every((row) => row[y] == null);
    curve.isReference = chart.references.includes(curve.name);
    curve.hasLine = !curve.isBand;
    if (curve.isBand) curve.color = GRAY;
    if (curve.isBand || curve.isReference || chart.is_step || curve.rows.length > MAX_MARKED_POINTS) curve.symbol = null;
  }
  const getMarks = (values, getStyle) =>
    Object.entries(values).map(([name, value], index) => {
      return { name, value, text: `${name}: ${formatValue(value, chart.x_format)}`, color: "#000", ...getStyle(index) };
    });
  const lines = getMarks(chart.marked_lines, (index) => ({ dash: cycle(DASHES, index), isVertical: true }));
  const points = getMarks(chart.marked_points, (index) => ({ symbol: cycle(POINT_SYMBOLS, index), isHollow: true }));
  const baselines = getBaselines(chart);

  const xValues = [...new Set(rows.map((row) => row[x]))];
  const isCategorical = typeof xValues[0] === "string";
  const tickCount = Math.floor(width / 64);
  const xScale = { type: isCategorical ? "point" : chart.log_x ? "log" : "linear", label: chart.x_title, inset: 8 };
  if (isCategorical) xScale.domain = xValues;
  if (isCategorical || chart.log_x) {
    xScale.ticks = xValues.filter((_, index) => index % Math.ceil(xValues.length / tickCount) === 0);
    xScale.tickFormat = (value) => formatValue(value, chart.x_format);
  } else if (xValues.length && chart.x_format.endsWith(".0f")) {
    xScale.ticks = d3.ticks(...d3.extent(xValues), tickCount).filter(Number.isInteger);
    xScale.tickFormat = chart.x_format;
  } else {
    Object.assign(xScale, { ticks: tickCount, tickFormat: getTickFormat(chart.x_format) });
  }

  const selectedLayers = x === "layer" && xValues.includes(getSelectedLayer()) ? [getSelectedLayer()] : [];
  const interpolation = chart.is_step ? "step-before" : "linear";
  const marks = [
    Plot.ruleX(selectedLayers, { stroke: SELECTED_LAYER_ENTRY.color, strokeWidth: 10, strokeOpacity: 0.25 }),
    series
      .filter((curve) => curve.rows.some((row) => row.low != null))
      .map(({ rows, color, isBand }) => {
        const interval = { x, y1: "low", y2: "high" };
        if (rows.length === 1) return Plot.ruleX(rows, { ...interval, stroke: color }); // A band would have no width.
        return Plot.areaY(rows, { ...interval, fill: color, fillOpacity: isBand ? 0.3 : 0.18 });
      }),
    baselines.map((baseline) => Plot.ruleY([baseline.value], getStroke(baseline))),
    lines.map((line) => Plot.ruleX([line.value], { ...getStroke(line), strokeWidth: 1 })),
    series.map((curve) => [
      curve.hasLine && Plot.line(curve.rows, { x, y, curve: interpolation, ...getStroke(curve), strokeWidth: curve.isReference ? 1.2 : 2 }),
      curve.symbol && Plot.dot(curve.rows, { x, y, fill: curve.color, symbol: curve.symbol, r: 2.5 }),
    ].filter(Boolean)),
    points.map(({ value, symbol }) => {
      return Plot.dot(series[0]?.rows.filter((row) => row[x] === value) ?? [], { x, y, symbol, r: 6, stroke: "#000" });
    }),
  ];
  const yScale = { label: chart.y_title, domain: chart.y_limits ?? undefined, grid: true, insetTop: 8, insetBottom: 8 };
  return {
    options: {
      height: Math.min(340, Math.max(240, 0.5 * width)),
      x: xScale,
      y: { ...yScale, nice: !chart.y_limits, ticks: 6, tickFormat: getTickFormat(chart.value_format) },
      marks,
    },
    legend: [...series, ...baselines, ...lines, ...points, ...selectedLayers.map(() => SELECTED_LAYER_ENTRY)],
    targets: series.map((curve) => curve.rows.filter((row) => (row[y] ?? row.high) != null)),
    locate: (row) => [row[x], row[y] ?? row.high],
    describe(row) {
      const others = rows.filter((other) => other !== row && other[x] === row[x]).slice(0, MAX_TOOLTIP_SERIES - 1);
      const format = (entry) => `${truncate(`${entry.series ?? chart.y_title}`, 60)}: ${formatEstimate(chart, entry, y)}`;
      const heading = `${chart.x_title} ${formatValue(row[x], chart.x_format)}`;
      return [heading, createElement("b", {}, format(row)), ...formatDetails(chart, row), ...others.map(format)];
    },
  };
}

function buildDotChart(chart, rows, width) {
  const { x, y } = chart;
  const series = splitSeries(chart, rows);
  const baselines = getBaselines(chart);
  const categories = [...new Set(rows.map((row) => row[y]))];
  const labelWidth = getLabelWidth(categories, 0.4 * width);
  const getOffset = (row) => 0.8 * ((series.findIndex(({ name }) => name === `${row.series ?? ""}`) + 0.5) / series.length - 0.5);
  const getY = (row) => categories.indexOf(row[y]) + getOffset(row);
  return {
    options: {
      height: 70 + categories.length * (14 + 10 * series.length),
      marginLeft: labelWidth + 14,
      x: { label: chart.x_title, domain: chart.x_limits ?? undefined, grid: true, inset: 8, ticks: width / 110, tickFormat: getTickFormat(chart.value_format) },
      y: {
        label: chart.y_title || null,
        domain: [categories.length - 0.5, -0.5],
        ticks: d3.range(categories.length),
        tickFormat: (index) => truncate(`${categories[index]}`, Math.floor(labelWidth / CHARACTER_WIDTH)),
      },
      marks: [
        baselines.map((baseline) => Plot.ruleX([baseline.value], getStroke(baseline))),
        series.map(({ rows, color, symbol }) => [
          Plot.ruleY(rows.filter((row) => row.low != null), { y: getY, x1: "low", x2: "high", stroke: color, strokeWidth: 1.5 }),
          Plot.dot(rows, { x, y: getY, fill: color, symbol, r: 4 }),
        ]),
      ],
    },
    legend: [...series, ...baselines],
    targets: d3.sort(rows.filter((row) => row[x] != null), getY).map((row) => [row]),
    locate: (row) => [row[x], getY(row)],
    describe: (row) => [`${row[y]}`, `${row.series ?? chart.x_title}: ${formatEstimate(chart, row, x)}`, ...formatDetails(chart, row)],
  };
}

function buildScatterChart(chart, rows, width) {
  const { x, y } = chart;
  // Colors repeat with a new symbol, because varying both makes a dense cloud harder to read.
  const series = splitSeries(chart, rows).map((entry) => ({ ...entry, symbol: cycle(SERIES_SYMBOLS, entry.round) }));
  const styles = new Map(series.map((entry) => [entry.name, entry]));
  const getStyle = (row) => styles.get(`${row.series ?? ""}`);
  const format = (value) => formatValue(value, chart.value_format);
  return {
    options: {
      height: Math.min(380, Math.max(260, 0.75 * width)),
      marginLeft: Math.max(46, 14 + getLabelWidth(d3.extent(rows, (row) => row[y]).map(d3.format(",.0f")), 0.3 * width)),
      x: { label: chart.x_title, inset: 8, ticks: width / 80 },
      y: { label: chart.y_title, inset: 8, ticks: 5 },
      color: { type: "identity" },
      symbol: { type: "identity" },
      marks: [Plot.dot(rows, { x, y, fill: (row) => getStyle(row).color, symbol: (row) => getStyle(row).symbol, r: 2.8, fillOpacity: 0.7 })],
    },
    legend: d3.sort(series, (entry) => entry.index),
    targets: [d3.sort(rows, (row) => row[x])],
    locate: (row) => [row[x], row[y]],
    describe: (row) => [
      ...(row.series == null ? [] : [truncate(`${row.series}`, 60)]),
      `${chart.x_title}: ${format(row[x])}`,
      `${chart.y_title}: ${format(row[y])}`,
      ...formatDetails(chart, row),
    ],
  };
}

function buildHeatMap(chart, rows, width) {
  const { x, y, categories } = chart;
  const color = { type: "linear", scheme: chart.scheme, domain: chart.limits, clamp: true };
  const getColor = Plot.scale({ color }).apply;
  const labelWidth = getLabelWidth(categories.y, 0.3 * width);
  const marginLeft = Math.max(labelWidth + 14, 36);
  const cellWidth = Math.min(120, (width - marginLeft - 16) / categories.x.length);
  const cellHeight = Math.min(80, cellWidth + 14, Math.max(16, 240 / categories.y.length));

  // Numbers on the x axis are thinned out where they would overlap, and names are rotated.
  const xLabelWidth = getLabelWidth(categories.x, 16 * CHARACTER_WIDTH);
  const isRotated = typeof categories.x[0] === "string" && xLabelWidth > cellWidth;
  const stride = Math.ceil((isRotated ? 13 : xLabelWidth + 6) / cellWidth - 0.1);
  const marginBottom = isRotated ? xLabelWidth + 32 : 42;
  const hasText = chart.text && getLabelWidth(rows.map((row) => row[chart.text]), Infinity) + 2 < cellWidth;
  const getTextColor = (row) => (d3.lab(getColor(row[chart.value])).l < 52 ? "#fff" : "#000");
  const selectedLayers = x === "layer" && categories.x.includes(getSelectedLayer()) ? [getSelectedLayer()] : [];
  const markedRows = rows.filter((row) => row.marked);
  return {
    options: {
      width: marginLeft + 16 + cellWidth * categories.x.length,
      height: 28 + marginBottom + cellHeight * categories.y.length,
      marginLeft,
      marginBottom,
      x: {
        type: "band",
        label: chart.x_title,
        domain: categories.x,
        padding: 0,
        round: false,
        ticks: categories.x.filter((_, index) => index % stride === 0),
        tickFormat: (value) => truncate(`${value}`, 16),
        tickRotate: isRotated ? -90 : 0,
      },
      y: {
        type: "band",
        label: chart.y_title,
        domain: categories.y,
        padding: 0,
        tickFormat: (value) => truncate(`${value}`, Math.floor(labelWidth / CHARACTER_WIDTH)),
      },
      color,
      marks: [
        Plot.cell(rows, { x, y, fill: chart.value, inset: 0.4 }),
        hasText ? Plot.text(rows, { x, y, text: (row) => `${row[chart.text]}`, fill: { value: getTextColor, scale: null } }) : null,
        Plot.dot(markedRows, { x, y, fill: "#fff", stroke: "#000", strokeWidth: 1, r: 3 }),
        Plot.cell(selectedLayers, { x: (layer) => layer, stroke: SELECTED_LAYER_ENTRY.color, strokeWidth: 2 }),
      ],
    },
    legend: markedRows.length ? [{ name: chart.mark_title, symbol: "circle", color: "#000", isHollow: true }] : [],
    colorBar: { label: chart.value_title, tickFormat: getTickFormat(chart.value_format) },
    targets: categories.y.map((value) => d3.sort(rows.filter((row) => row[y] === value), (row) => categories.x.indexOf(row[x]))),
    locate: (row) => [row[x], row[y]],
    describe: (row) => [
      `${chart.x_title}: ${row[x]}`,
      `${chart.y_title}: ${row[y]}`,
      createElement("b", {}, `${chart.value_title}: ${formatEstimate(chart, row, chart.value)}`),
      ...formatDetails(chart, row),
      ...(row.marked ? [chart.mark_title] : []),
    ],
  };
}

const CHART_BUILDERS = {
  LineChart: buildLineChart,
  DotChart: buildDotChart,
  ScatterChart: buildScatterChart,
  HeatMap: buildHeatMap,
};
