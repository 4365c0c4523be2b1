// The sweep's page: the selected rows of the table of runs are overlaid in one chart for each metric.

const MAX_RUNS_WITH_BANDS = 4;

const runCheckboxes = [...document.querySelectorAll("#runs-table tbody input")]; // In order of `run_index`.
const runFilter = document.getElementById("run-filter");
const intervalCheckbox = document.getElementById("show-intervals");
const overlayFigure = document.getElementById("runs-figure");
const contrastRuns = await readEmbeddedData(document.querySelector("#contrast-runs script")).json();

const isListed = (checkbox) => !checkbox.closest("tr").hidden;

function updateRunCount() {
  const selectedCount = runCheckboxes.filter(({ checked }) => checked).length;
  const listedCount = runCheckboxes.filter(isListed).length;
  document.getElementById("run-count").value = `${listedCount} of ${runCheckboxes.length} listed, ${selectedCount} selected`;
}

function updateBands() {
  overlayFigure.classList.toggle("without-bands", !intervalCheckbox.checked);
}

function updateOverlay() {
  const isSelected = (row) => runCheckboxes[row.run_index].checked;
  for (const element of overlayFigure.querySelectorAll(".chart")) {
    const view = chartViews.get(element);
    element.hidden = !view.rows.some(isSelected);
    view.setFilter(isSelected);
  }
  document.getElementById("empty-selection").hidden = runCheckboxes.some(({ checked }) => checked);
  updateRunCount();
}

/** Replace the selection with the runs for which `predicate(checkbox, index)` is true. */
function selectRuns(predicate) {
  runCheckboxes.forEach((checkbox, index) => (checkbox.checked = predicate(checkbox, index)));
  intervalCheckbox.checked = runCheckboxes.filter(({ checked }) => checked).length <= MAX_RUNS_WITH_BANDS;
  updateBands();
  updateOverlay();
}

/** List only the runs whose text cells contain every word of the filter. */
function filterRuns() {
  const words = runFilter.value.toLowerCase().split(/\s+/);
  for (const row of document.querySelectorAll("#runs-table tbody tr")) {
    const text = [...row.querySelectorAll("td:not([data-sort])")].map((cell) => cell.textContent).join(" ").toLowerCase();
    row.hidden = !words.every((word) => text.includes(word));
  }
  updateRunCount();
}

runFilter.addEventListener("input", filterRuns);
intervalCheckbox.addEventListener("change", updateBands);
document.getElementById("runs-table").addEventListener("change", updateOverlay);
document.getElementById("select-listed").addEventListener("click", () => selectRuns(isListed));
document.getElementById("clear-selection").addEventListener("click", () => selectRuns(() => false));
document.querySelectorAll("[id$=-contrasts-table] a").forEach((link, contrastIndex) => {
  link.addEventListener("click", () => selectRuns((_, index) => contrastRuns.indices[contrastIndex].includes(index)));
});
selectRuns(({ checked }) => checked);
