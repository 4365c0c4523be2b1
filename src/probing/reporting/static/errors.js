// The searchable list of the selected layer's errors. html/sections/selected_layer.py describes its data.

const INITIAL_ERROR_COUNT = 10;
const ADDED_ERROR_COUNT = 100;

const errorSection = document.getElementById("errors");
const searchInput = errorSection.querySelector("input");
const moreButton = errorSection.querySelector("button");

const [columnData, outcomeData] = [...errorSection.querySelectorAll("script")].map(readEmbeddedData);
const { classes, testCount, rows: rowIds, targets, confidences, confidenceLayers, texts } = await columnData.json();
const isRegression = classes.length === 0;
const outcomes = new (isRegression ? Float32Array : Int16Array)(await outcomeData.arrayBuffer());
const textColumns = Object.entries(texts).filter(([, { values }]) => values.some(Boolean));

const getLayerOutcomes = (layerIndex) => outcomes.subarray(layerIndex * rowIds.length, (layerIndex + 1) * rowIds.length);
const formatCount = (count, noun) => `${count.toLocaleString("en")} ${noun}${count === 1 ? "" : "s"}`;

/** For each row, the number of layers that misclassify it. */
const errorCounts = new Uint16Array(rowIds.length);
if (!isRegression) {
  for (const layerIndex of layers.keys()) {
    getLayerOutcomes(layerIndex).forEach((prediction, index) => (errorCounts[index] += prediction !== targets[index]));
  }
}

/** Return the indices of the errors of `layer`, the most severe first, with the list's columns and its description. */
function findErrors(layer) {
  const outcome = getLayerOutcomes(layers.indexOf(layer));
  const sortBy = (indices, severities) => indices.sort((a, b) => severities[b] - severities[a]);
  if (isRegression) {
    const format = d3.format(".6~r");
    return {
      indices: sortBy([...rowIds.keys()], outcome.map(Math.abs)),
      columns: {
        Target: (index) => `${targets[index]}`,
        Prediction: (index) => format(targets[index] - outcome[index]),
        Residual: (index) => d3.format("+.3~r")(outcome[index]),
      },
      description: `${formatCount(testCount, "test row")} at layer ${layer}, the largest residual first`,
    };
  }
  const indices = [...rowIds.keys()].filter((index) => outcome[index] !== targets[index]);
  const hasConfidences = indices.every((index) => confidenceLayers[index] === layer);
  const columns = { Label: (index) => classes[targets[index]], Prediction: (index) => classes[outcome[index]] };
  if (hasConfidences) columns.Confidence = (index) => confidences[index].toFixed(3);
  columns["Layers in error"] = (index) => `${errorCounts[index]} of ${layers.length}`;
  const order = indices.length < 2 ? "" : `, the most ${hasConfidences ? "confident" : "persistent"} first`;
  return {
    indices: sortBy(indices, hasConfidences ? confidences : errorCounts),
    columns,
    description: `${formatCount(indices.length, "error")} in ${formatCount(testCount, "test row")} at layer ${layer}${order}`,
  };
}

/** Return a predicate for the rows whose texts, label or prediction contain `query`, or whose number equals it. */
function createMatcher(query, columns) {
  const contains = (text) => text.toLowerCase().includes(query.toLowerCase());
  const textMatches = textColumns.map(([, { values, indices }]) => ({ indices, isMatch: values.map(contains) }));
  return (index) =>
    `${rowIds[index]}` === query ||
    textMatches.some(({ indices, isMatch }) => isMatch[indices[index]]) ||
    (!isRegression && (contains(columns.Label(index)) || contains(columns.Prediction(index))));
}

let errors;

function drawErrors(maxCount = INITIAL_ERROR_COUNT) {
  const query = searchInput.value.trim();
  const matches = query ? errors.indices.filter(createMatcher(query, errors.columns)) : errors.indices;
  const columns = [
    { title: "Row", getText: (index) => `${rowIds[index]}` },
    ...textColumns.map(([title, { values, indices }]) => {
      return { title, getText: (index) => values[indices[index]], className: title === "Word" ? "" : "text" };
    }),
    ...Object.entries(errors.columns).map(([title, getText]) => ({ title, getText })),
  ];
  const createRow = (index) =>
    createElement("tr", {}, ...columns.map(({ getText, className = "" }) => {
      return createElement("td", { className, dir: className ? "auto" : "ltr" }, getText(index));
    }));
  const headers = columns.map(({ title }) => createElement("th", { scope: "col" }, title));
  errorSection.querySelector("thead").replaceChildren(createElement("tr", {}, ...headers));
  errorSection.querySelector("tbody").replaceChildren(...matches.slice(0, maxCount).map(createRow));
  errorSection.querySelector(".table").hidden = matches.length === 0;
  moreButton.hidden = matches.length <= maxCount;

  const sentences = [errors.description];
  if (query) sentences.push(`${formatCount(matches.length, "row")} with “${query}”`);
  if (matches.length > maxCount) sentences.push(`Showing ${maxCount.toLocaleString("en")}`);
  document.getElementById("error-count").textContent = `${sentences.join(". ")}.`;
}

function updateErrors() {
  errors = findErrors(getSelectedLayer());
  drawErrors();
}

addLayerListener(updateErrors);
searchInput.addEventListener("input", () => drawErrors());
moreButton.addEventListener("click", () => drawErrors(errorSection.querySelector("tbody").rows.length + ADDED_ERROR_COUNT));
updateErrors();
