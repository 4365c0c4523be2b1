// Draws each `.chart` element, and lets the pointer, a tap and the keyboard read its values and select a layer.

const PLOT_STYLE = { fontSize: "12px", fontFamily: "inherit", overflow: "visible" };
const MAX_LEGEND_ENTRIES = 24;

/** Create the legend's sample of a line, band or symbol. */
function createSwatch({ color, dash, symbol, hasLine, isBand, isVertical, isHollow }) {
  const svg = d3.create("svg").attr("viewBox", "-12 -7 24 14").attr("width", 24).attr("height", 14);
  const addPath = (path) => svg.append("path").attr("d", path).attr("stroke", color).attr("stroke-width", 1.5);
  if (isBand) addPath("M-12 0H12").attr("stroke-width", 10).attr("opacity", 0.3);
  if (hasLine || isVertical) addPath(isVertical ? "M0 -7V7" : "M-12 0H12").attr("stroke-dasharray", dash);
  if (symbol) {
    const type = d3[`symbol${symbol[0].toUpperCase()}${symbol.slice(1)}`];
    addPath(d3.symbol(type, isHollow ? 50 : 24)()).attr("fill", isHollow ? "none" : color);
  }
  return svg.node();
}

function createLegend(entries) {
  const namedEntries = entries.filter(({ name }) => name);
  const items = namedEntries.slice(0, MAX_LEGEND_ENTRIES).map((entry) => {
    const label = createElement("span", {}, truncate(entry.text ?? entry.name, 80));
    return createElement("span", {}, createSwatch(entry), attachDefinition(label, entry.name));
  });
  if (namedEntries.length > items.length) items.push(`and ${namedEntries.length - items.length} more`);
  return items;
}

class ChartView {
  #filter = () => true;
  #targets = []; // For each line of targets, each target's row and its position in pixels.
  #activeTarget;
  #width;

  constructor(element, chart) {
    const columns = Object.entries(chart.table);
    this.element = element;
    this.chart = chart;
    this.rows = columns[0][1].map((_, index) => Object.fromEntries(columns.map(([name, values]) => [name, values[index]])));
    this.cursor = createElement("div", { className: "cursor", hidden: true });
    this.legend = createElement("div", { className: "legend" });
    this.plot = createElement("div", { className: "plot", tabIndex: 0, role: "application" });
    this.plot.ariaLabel = "Chart. The arrow keys read its values.";
    const title = chart.title && createElement("div", { className: "chart-title" }, attachDefinition(createElement("span", {}, chart.title)));
    element.replaceChildren(title, this.plot, this.legend);

    this.plot.addEventListener("pointermove", (event) => this.#activate(this.#findNearestTarget(event)));
    this.plot.addEventListener("click", (event) => this.#select(this.#findNearestTarget(event)));
    this.plot.addEventListener("keydown", (event) => this.#handleKey(event));
    this.plot.addEventListener("focus", () => this.#activate(this.#activeTarget ?? this.#getInitialTarget()));
    this.plot.addEventListener("blur", () => (this.cursor.hidden = true));
    this.plot.addEventListener("mouseleave", () => (this.cursor.hidden = true));
    if (chart.layer !== null || chart.x === "layer") addLayerListener(() => this.draw());
  }

  /** Show only the rows for which `predicate` is true. */
  setFilter(predicate) {
    this.#filter = predicate;
    this.draw();
  }

  /** Draw the chart at the element's width, instead of scaling it, so that its type size is constant. */
  draw(width = this.element.clientWidth) {
    this.#width = width;
    if (!width) return; // The chart is inside a closed <details>.
    const { chart } = this;
    const layer = getSelectedLayer() ?? chart.layer;
    const rows = this.rows.filter((row) => (chart.layer === null || row.layer === layer) && this.#filter(row));
    const { options, legend, colorBar, targets, locate, describe } = CHART_BUILDERS[chart.type](chart, rows, width);
    const svg = Plot.plot({
      ...{ width, marginTop: 28, marginRight: 16, marginBottom: 42, marginLeft: 46, style: PLOT_STYLE },
      ...options,
      x: { labelAnchor: "center", labelArrow: "none", ...options.x },
      y: { labelAnchor: "top", labelArrow: "none", ...options.y },
    });
    this.plot.replaceChildren(svg, this.cursor);
    this.legend.replaceChildren(...createLegend(legend));
    if (colorBar) {
      this.legend.prepend(svg.legend("color", { ...colorBar, width: 240, ticks: 4, marginLeft: 14, marginRight: 18, style: PLOT_STYLE }));
    }

    const scales = [svg.scale("x"), svg.scale("y")];
    const toPixels = (value, axis) => scales[axis].apply(value) + (scales[axis].bandwidth ?? 0) / 2;
    this.describe = describe;
    this.#targets = targets
      .filter((line) => line.length)
      .map((line, lineIndex) => line.map((row, index) => ({ row, lineIndex, index, position: locate(row).map(toPixels) })));
    this.#activeTarget = this.#targets.flat().find(({ row }) => row === this.#activeTarget?.row);
  }

  /** Redraw the chart if `width` differs from that of the last drawing. */
  resize(width) {
    if (width !== this.#width) this.draw(width);
  }

  #getInitialTarget() {
    return this.#targets[0]?.find(({ row }) => row.layer === getSelectedLayer()) ?? this.#targets[0]?.[0];
  }

  #findNearestTarget(event) {
    const [x, y] = d3.pointer(event, this.plot);
    const yWeight = this.chart.type === "LineChart" ? 0.1 : 1; // Along a curve, the x position matters most.
    return d3.least(this.#targets.flat(), ({ position }) => Math.hypot(position[0] - x, yWeight * (position[1] - y)));
  }

  #activate(target) {
    if (!target) return;
    this.#activeTarget = target;
    this.cursor.hidden = false;
    Object.assign(this.cursor.style, { left: `${target.position[0]}px`, top: `${target.position[1]}px` });
    showTooltip(this.describe(target.row), this.plot, this.cursor);
  }

  #select(target) {
    this.#activate(target);
    if (target && [this.chart.x, this.chart.y].includes("layer")) selectLayer(target.row.layer);
  }

  #handleKey(event) {
    const target = this.#activeTarget ?? this.#getInitialTarget();
    if (!target) return;
    const line = this.#targets[target.lineIndex];
    const findInLine = (index) => d3.least(this.#targets[index] ?? [], ({ position }) => Math.abs(position[0] - target.position[0]));
    const actions = {
      ArrowLeft: () => this.#activate(line[target.index - 1]),
      ArrowRight: () => this.#activate(line[target.index + 1]),
      ArrowUp: () => this.#activate(findInLine(target.lineIndex - 1)),
      ArrowDown: () => this.#activate(findInLine(target.lineIndex + 1)),
      Home: () => this.#activate(line[0]),
      End: () => this.#activate(line.at(-1)),
      Enter: () => this.#select(target),
      " ": () => this.#select(target),
    };
    if (event.key in actions) {
      event.preventDefault();
      actions[event.key]();
    }
  }
}

/** The view of each `.chart` element. */
const chartViews = new Map(
  await Promise.all(
    [...document.querySelectorAll(".chart")].map(async (element) => {
      return [element, new ChartView(element, await readEmbeddedData(element.querySelector("script")).json())];
    }),
  ),
);

function resizeCharts() {
  const widths = [...chartViews.keys()].map((element) => element.clientWidth); // Reading them first needs one layout.
  [...chartViews.values()].forEach((view, index) => view.resize(widths[index]));
}

resizeCharts();
for (const type of ["resize", "beforeprint", "afterprint"]) addEventListener(type, resizeCharts);
document.addEventListener("toggle", resizeCharts, { capture: true });
