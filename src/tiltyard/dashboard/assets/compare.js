import { renderChartControls, renderCharts } from "./chart.js";
import { getColorStyle, h, renderEmpty, renderSection, renderSelect, renderTable } from "./dom.js";
import { fetchData, updateParams } from "./router.js";

// The number of colors in the palette.
const MAX_RUNS = 8;

function renderRunPicker(runs, selected) {
  const renderCheckbox = (name) => {
    const isSelected = selected.includes(name);
    const onchange = () =>
      updateParams({
        runs: isSelected ? selected.filter((other) => other !== name) : [...selected, name],
      });
    const disabled = isSelected ? selected.length === 1 : selected.length >= MAX_RUNS;
    const checkbox = h("input", {
      type: "checkbox",
      name: `run ${name}`,
      checked: isSelected,
      disabled,
      onchange,
    });
    return h("label.pick", isSelected ? getColorStyle(selected.indexOf(name)) : {}, checkbox, name);
  };
  return h("div.picks", runs.map(renderCheckbox));
}

function renderConfigDiff(rows, selected) {
  if (selected.length < 2) return null;
  if (!rows.length)
    return renderSection(
      "Settings that differ",
      null,
      h("p.note", "These runs have the same config."),
    );
  const headings = [
    "Setting",
    ...selected.map((name, index) => h("th", h("span.swatch", getColorStyle(index), name))),
  ];
  const renderCell = (value) => (value === null ? h("td.muted", "–") : h("code", value));
  const tableRows = rows.map(({ key, values }) => [h("td.tight", key), ...values.map(renderCell)]);
  return renderSection(
    "Settings that differ",
    null,
    renderTable(headings, tableRows, "differences"),
  );
}

export const comparePage = {
  isMultiRun: true,
  async load(params) {
    const runs = (await fetchData("runs")).runs
      .filter((run) => !run.problem)
      .map((run) => run.name);
    const selected =
      params.runs.length ? params.runs : params.run ? [params.run] : runs.slice(0, 2);
    return {
      runs: runs.sort(),
      selected,
      ...(await fetchData("compare", { ...params, runs: selected })),
    };
  },
  render({ runs, selected, keys, charts, differences: rows }, params) {
    const addKey = (key) =>
      updateParams({ keys: [key, ...params.keys.filter((other) => other !== key)] });
    const controls = h(
      "div.controls",
      renderSelect("key", "Add", [["", "a metric…"], ...keys], "", addKey),
      renderChartControls(),
    );
    const nonemptyCharts = charts.filter((chart) => chart.lines.length);
    const singleRunNote =
      runs.length < 2 &&
      h("p.note", "There is one run here. To compare several, serve their parent directory.");
    return [
      renderSection("Runs", null, renderRunPicker(runs, selected), singleRunNote),
      renderSection(
        "Metrics",
        controls,
        nonemptyCharts.length
          ? renderCharts(nonemptyCharts, selected)
          : renderEmpty("There are no metrics yet"),
      ),
      renderConfigDiff(rows, selected),
    ];
  },
};
