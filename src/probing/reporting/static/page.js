// What every page has: embedded data, tooltips, sortable tables and the layer control.
// A page's scripts are concatenated into one module, starting with this file. Text is never parsed as HTML.

const TOOLTIP_MARGIN = 8;

let tooltipOwner;
const tooltip = document.getElementById("tooltip");
const layerInput = document.getElementById("layer");
const layers = layerInput ? JSON.parse(layerInput.dataset.layers) : [];
const definitions = new Map(
  [...document.querySelectorAll(".glossary dt")].map((term) => [term.textContent, term.nextSibling.textContent]),
);

/** Create an element with `properties`. Strings among `children` become text nodes. */
function createElement(tag, properties = {}, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

/** Give `element` a tooltip with the definition of the longest term that `text` starts with, and return it. */
function attachDefinition(element, text = element.textContent) {
  const term = [...definitions.keys()].findLast((term) => `${text} `.startsWith(`${term} `)); // They are sorted.
  if (term) {
    element.dataset.term = term;
    element.tabIndex = 0;
  }
  return element;
}

/** Decode an element that html/embedding.py wrote. Call `json()` or `arrayBuffer()` on the result. */
function readEmbeddedData(element) {
  const binary = atob(element.textContent);
  const bytes = new Uint8Array(binary.length);
  for (let index = 0; index < bytes.length; index++) bytes[index] = binary.charCodeAt(index);
  return new Response(new Response(bytes).body.pipeThrough(new DecompressionStream("deflate")));
}

/** Show `lines` above `anchorElement`, or below it if they do not fit, until the pointer or the focus leaves `owner`. */
function showTooltip(lines, owner, anchorElement = owner) {
  const anchor = anchorElement.getBoundingClientRect();
  tooltipOwner = owner;
  tooltip.replaceChildren(...lines.map((line) => createElement("div", {}, line)));
  tooltip.hidden = false;
  const maxLeft = document.documentElement.clientWidth - tooltip.offsetWidth - TOOLTIP_MARGIN;
  const left = Math.max(TOOLTIP_MARGIN, Math.min(maxLeft, (anchor.left + anchor.right - tooltip.offsetWidth) / 2));
  const top = anchor.top - tooltip.offsetHeight - TOOLTIP_MARGIN;
  tooltip.style.left = `${scrollX + left}px`;
  tooltip.style.top = `${scrollY + (top >= 0 ? top : anchor.bottom + TOOLTIP_MARGIN)}px`;
}

function hideTooltip({ target }) {
  if (target === tooltipOwner) tooltip.hidden = true;
}

function showDefinition({ target }) {
  const term = target.closest?.("[data-term]");
  if (term) showTooltip([definitions.get(term.dataset.term)], term);
}

/** Return the selected layer, or undefined if the page has no layer control. */
function getSelectedLayer() {
  return layers[layerInput?.value];
}

function selectLayer(layer) {
  if (!layers.includes(layer)) return;
  layerInput.value = layers.indexOf(layer);
  layerInput.dispatchEvent(new Event("input"));
}

function addLayerListener(listener) {
  layerInput?.addEventListener("input", listener);
}

/** Sort a table by the column of `header`, or reverse its order. Missing values are last in both directions. */
function sortTable(header) {
  const sign = header.ariaSort === "ascending" ? -1 : 1;
  for (const cell of header.parentElement.cells) cell.ariaSort = null;
  header.ariaSort = sign > 0 ? "ascending" : "descending";

  const body = header.closest("table").tBodies[0];
  const isNumeric = [...body.rows].some((row) => "sort" in row.cells[header.cellIndex].dataset);
  const entries = [...body.rows].map((row) => {
    const cell = row.cells[header.cellIndex];
    const key = isNumeric ? Number(cell.dataset.sort) : cell.textContent.trim();
    return { row, key, isMissing: key === "" || Number.isNaN(key) };
  });
  const compare = isNumeric ? (a, b) => a - b : new Intl.Collator("en", { numeric: true }).compare;
  entries.sort((a, b) => a.isMissing - b.isMissing || sign * compare(a.key, b.key));
  body.append(...entries.map(({ row }) => row));
}

document.addEventListener("pointermove", showDefinition);
document.addEventListener("focusin", showDefinition);
document.addEventListener("focusout", hideTooltip);
document.addEventListener("pointerout", (event) => event.pointerType === "mouse" && hideTooltip(event));
document.addEventListener("click", showDefinition);
document.addEventListener("keydown", ({ key }) => (tooltip.hidden ||= key === "Escape"));

for (const element of document.querySelectorAll(".term")) attachDefinition(element);

for (const button of document.querySelectorAll(".sortable thead button")) {
  button.addEventListener("click", () => sortTable(button.parentElement));
}

addLayerListener(() => {
  layerInput.ariaValueText = document.querySelector(".layer-control output").value = getSelectedLayer();
});

addEventListener("beforeprint", () => document.documentElement.classList.add("printing"));
addEventListener("afterprint", () => document.documentElement.classList.remove("printing"));
