import { renderChartControls, renderCharts } from "./chart.js";
import { getColorStyle, h, makeTooltip, renderSection, renderTable, renderTile } from "./dom.js";
import { formatCount, formatDate, formatDuration, formatNumber, pluralize } from "./format.js";
import { fetchData } from "./router.js";

function renderTiles({ figures, attempts, recent_steps }) {
  const recentNote = `over the last ${pluralize(recent_steps, "step")}`;
  const renderFigure = (label, key, note) =>
    renderTile(label, formatNumber(figures[key]?.value), note, figures[key]?.help);
  return h(
    "div.tiles",
    renderFigure("Workers", "workers", "ready at the last step"),
    renderFigure("Restarts", "restarts", `${pluralize(attempts.length, "attempt")} in all`),
    renderFigure("Tokens a second", "tokens_per_second", recentNote),
    renderFigure("Staleness", "staleness", recentNote),
  );
}

const [BUSY, IDLE, OTHER] = [0, 1, 7].map(getColorStyle);

/** Render a stacked bar. `segments` are `[label, colorStyle, figure]`. */
function renderTimeBar(title, totalSeconds, segments) {
  const getFraction = ({ value }) => Math.min(1, Math.max(0, value / totalSeconds));
  const renderSegment = ([, colorStyle, figure]) =>
    h("span", { ...colorStyle, "--size": getFraction(figure) });
  const renderLegendItem = ([label, colorStyle, figure]) =>
    h(
      "li",
      colorStyle,
      h("span", makeTooltip(figure.help), label),
      h("b", `${Math.round(100 * getFraction(figure))}%`),
    );
  return h(
    "div.spent",
    h("h3", title),
    h("div.stack", segments.map(renderSegment)),
    h("ul.legend", segments.map(renderLegendItem)),
  );
}

function renderTimeSpent({ figures, recent_steps }) {
  const keys = ["step", "learner", "waiting", "workers_idle"];
  const [step, computing, waiting, idle] = keys.map(
    (key) => figures[`seconds/${key}`] ?? { value: 0 },
  );
  if (!step.value) return null;
  const getRemainder = (...segments) => ({
    value: segments.reduce((remaining, segment) => remaining - segment.value, step.value),
  });
  const learner = [
    ["computing", BUSY, computing],
    ["waiting for groups", IDLE, waiting],
    ["other work", OTHER, getRemainder(computing, waiting)],
  ];
  const workers = [
    ["playing", BUSY, getRemainder(idle)],
    ["idle", IDLE, idle],
  ];
  return renderSection(
    "Where the time goes",
    h(
      "span.muted",
      `A step takes ${formatDuration(step.value)}, over the last ${formatCount(recent_steps)}`,
    ),
    h(
      "div.card.padded",
      renderTimeBar("Learner", step.value, learner),
      renderTimeBar("Workers", step.value, workers),
    ),
  );
}

function renderHardware(actorsByKind) {
  const lists = Object.entries(actorsByKind).filter(([, actors]) => Array.isArray(actors));
  const rows = lists.flatMap(([kind, actors]) =>
    actors.map((actor, index) => ({ member: `${kind} ${index}`, ...actor })),
  );
  const names = [...new Set(rows.flatMap(Object.keys))];
  const cells = rows.map((row) => names.map((name) => h("td.tight", String(row[name] ?? "–"))));
  return rows.length > 0 && renderSection("Hardware", null, renderTable(names, cells));
}

function renderReason({ reason, changes = [] }, index) {
  if (!reason) return [index ? "Resumed" : "Started", ...changes].join(". ");
  const [summary] = reason.split(/[:\n]/);
  return summary === reason
    ? reason
    : h("details", { id: `attempt-${index}` }, h("summary", summary), h("pre", reason));
}

export const systemPage = {
  load: (params) => fetchData("system", params),
  render(data) {
    const renderAttempt = (attempt, index) => [
      index + 1,
      h("td.tight", formatDate(attempt.started)),
      formatCount(attempt.from_step ?? 0),
      renderReason(attempt, index),
    ];
    return [
      renderTiles(data),
      renderTimeSpent(data),
      data.charts.length > 0 &&
        renderSection("Over the run", renderChartControls(), renderCharts(data.charts)),
      renderHardware(data.hardware),
      renderSection(
        "Attempts",
        null,
        renderTable(
          ["Attempt", "Began", "From step", "Why"],
          data.attempts.map(renderAttempt).reverse(),
          "attempts",
        ),
      ),
      data.more.length > 0 && renderSection("Other measures", null, renderCharts(data.more)),
    ];
  },
};
