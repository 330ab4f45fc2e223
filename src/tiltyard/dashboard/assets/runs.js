import { h, renderEmpty, renderSection, renderTable } from "./dom.js";
import { formatCount, formatDate } from "./format.js";
import { buildLink, fetchData } from "./router.js";

const STATE_CLASSES = { running: "live", finished: "good", failed: "bad", unreadable: "bad" };

export const renderState = (run) => h(`span.state.${STATE_CLASSES[run.state] ?? ""}`, run.state);

export function renderProgress({ step, steps }) {
  return h("progress", {
    value: step,
    max: Math.max(step, steps ?? 0, 1),
    "aria-label": "Progress",
  });
}

function renderRow(run) {
  const name = h("a.name", { href: buildLink("overview", { run: run.name }) }, run.name);
  if (run.problem) return [name, renderState(run), h("td.muted", { colspan: 4 }, run.problem)];
  return [
    name,
    renderState(run),
    run.game,
    h("td.muted", run.model),
    h(
      "td.tight",
      renderProgress(run),
      ` ${formatCount(run.step)} of ${formatCount(run.steps ?? 0)}`,
    ),
    h("td.muted.tight", formatDate(1000 * run.written)),
  ];
}

export const runsPage = {
  isMultiRun: true,
  load: () => fetchData("runs"),
  render({ folder: directory, runs }) {
    if (!runs.length) {
      return renderEmpty(
        `There are no runs in ${directory} yet`,
        "A run appears here once tiltyard train has started it.",
      );
    }
    const compareLink = runs.length > 1 && h("a.button", { href: "#/compare" }, "Compare runs");
    const headings = ["Run", "State", "Game", "Model", "Steps", "Last written"];
    return renderSection(
      `Runs in ${directory}`,
      compareLink,
      renderTable(headings, runs.map(renderRow)),
    );
  },
};
