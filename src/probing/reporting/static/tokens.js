// Colors each token by its value at the selected layer. html/token_page.py writes the data.

// Text has a contrast ratio of at least 7 on each of these colors.
const DIVERGING_COLORS = ["#74b4f0", "#ffffff", "#f79a55"];
const SEQUENTIAL_COLORS = ["#ffffff", "#5fbfae"];

const { classes, valueRange, tokens, sequences, contributions } = await readEmbeddedData(
  document.querySelector(".texts script"),
).json();
const contributionInput = document.getElementById("show-contributions");
const promptElements = [...document.querySelectorAll(".prompt p")];
let activeToken;

const getTokenElements = (prompt) => [...prompt.querySelectorAll("[data-token]")];
const getLayerIndex = () => layers.indexOf(getSelectedLayer());
const formatPrediction = (value) => `${Number(value.toPrecision(5))}`;

/** Describe the prediction for item `index` of `items`, which is `tokens` or `sequences`. */
function describePrediction({ values, classIndices }, index) {
  const value = values[getLayerIndex()][index];
  if (!classes.length) return `Prediction: ${formatPrediction(value)}`;
  return `Probability of ${classes[classIndices?.[getLayerIndex()][index] ?? 1]}: ${value.toFixed(3)}`;
}

/** Return the color scale's title, ticks and colors, and a function from a prompt's token indices to [0, 1]. */
function getColorScale() {
  if (contributionInput?.checked) {
    const weights = contributions[getLayerIndex()];
    const normalize = (indices) => {
      const maxWeight = indices.reduce((maximum, index) => Math.max(maximum, weights[index]), 0);
      return indices.map((index) => weights[index] / (maxWeight || 1));
    };
    return { title: "Pooling weight", ticks: ["0", "the text's maximum"], colors: SEQUENTIAL_COLORS, normalize };
  }
  const [low, high] = valueRange;
  const values = tokens.values[getLayerIndex()];
  const normalize = (indices) => indices.map((index) => Math.min(1, Math.max(0, (values[index] - low) / (high - low || 1))));
  const ticks = [low, (low + high) / 2, high].map(formatPrediction);
  if (classes.length > 2) return { title: "Probability of the predicted class", ticks, colors: SEQUENTIAL_COLORS, normalize };
  return { title: classes.length ? `Probability of ${classes[1]}` : "Prediction", ticks, colors: DIVERGING_COLORS, normalize };
}

function interpolateColor(colors, fraction) {
  const position = fraction * (colors.length - 1);
  const index = Math.min(Math.floor(position), colors.length - 2);
  return `color-mix(in srgb, ${colors[index]}, ${colors[index + 1]} ${100 * (position - index)}%)`;
}

function drawTokens() {
  const { title, ticks, colors, normalize } = getColorScale();
  document.getElementById("scale-title").textContent = title;
  document.getElementById("scale-gradient").style.background = `linear-gradient(to right, ${colors})`;
  document.getElementById("scale-ticks").replaceChildren(...ticks.map((tick) => createElement("span", {}, tick)));
  const classIndices = tokens.classIndices?.[getLayerIndex()];
  for (const [promptIndex, prompt] of promptElements.entries()) {
    const elements = getTokenElements(prompt);
    const fractions = normalize(elements.map((element) => element.dataset.token));
    for (const [index, element] of elements.entries()) {
      element.style.backgroundColor = interpolateColor(colors, fractions[index]);
      if (classIndices) element.dataset.class = classes[classIndices[element.dataset.token]];
    }
    if (sequences) prompt.previousSibling.textContent = describePrediction(sequences, promptIndex);
  }
}

function activateToken(element) {
  if (!element) return;
  activeToken?.classList.remove("active");
  activeToken = element;
  element.classList.add("active");
  const lines = [describePrediction(tokens, element.dataset.token)];
  if (contributions) lines.push(`Pooling weight: ${contributions[getLayerIndex()][element.dataset.token].toFixed(3)}`);
  showTooltip(lines, element.parentElement, element);
}

for (const prompt of promptElements) {
  for (const type of ["pointermove", "click"]) {
    prompt.addEventListener(type, ({ target }) => activateToken(target.closest("[data-token]")));
  }
  for (const type of ["blur", "mouseleave"]) {
    prompt.addEventListener(type, (event) => {
      activeToken?.classList.remove("active");
      hideTooltip(event);
    });
  }
  prompt.addEventListener("focus", () => activateToken(prompt.querySelector(".probed") ?? prompt.querySelector("[data-token]")));
  prompt.addEventListener("keydown", ({ key }) => {
    const elements = getTokenElements(prompt);
    const step = { ArrowLeft: -1, ArrowRight: 1 }[key];
    if (step) activateToken(elements[elements.indexOf(activeToken) + step]);
  });
}

addLayerListener(drawTokens);
contributionInput?.addEventListener("change", drawTokens);
drawTokens();
