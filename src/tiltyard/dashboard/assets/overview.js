import { getLabels, renderChartControls, renderCharts } from "./chart.js";
import {
  h,
  makeTooltip,
  renderEmpty,
  renderSection,
  renderSelect,
  renderTable,
  renderTile,
} from "./dom.js";
import {
  formatCount,
  formatDuration,
  formatNumber,
  formatPercent,
  formatSigned,
  pluralize,
} from "./format.js";
import { buildLink, fetchData, updateParams } from "./router.js";
import { renderProgress } from "./runs.js";

function renderTiles({ status, findings, episodes, dropped, tokens, seconds }) {
  const secondsLeft = findings.some(({ key }) => key === "silent") ? null : status.seconds_left;
  const titles = [...new Set(findings.map((finding) => finding.title))];
  const healthLabel = findings.length ? pluralize(findings.length, "warning") : "No warnings";
  return h(
    "div.tiles",
    renderTile(
      "Progress",
      [formatCount(status.step), h("small", ` of ${pluralize(status.steps ?? 0, "step")}`)],
      renderProgress(status),
    ),
    secondsLeft === null
      ? renderTile(
          "Time trained",
          formatDuration(seconds),
          `${formatDuration(seconds / status.step)} a step`,
        )
      : renderTile(
          "Time left",
          formatDuration(secondsLeft),
          `after ${formatDuration(seconds)}`,
          "At the pace of the last 20 steps.",
        ),
    renderTile(
      "Episodes",
      dropped
        ? [formatNumber(episodes - dropped), h("small", ` of ${formatNumber(episodes)} finished`)]
        : formatNumber(episodes),
      `${formatNumber(tokens)} tokens sampled`,
    ),
    renderTile(
      "Health",
      h(`a.${findings.length ? "warn" : "good"}`, { href: buildLink("health") }, healthLabel),
      titles.join(" · ") || "Every check passes",
    ),
  );
}

function renderEstimate(cell, key, { difference }) {
  if (!cell) return h("td.figure.muted", "–");
  const formatBase = /^(policy_|side_)?win_rate\//.test(key) ? formatPercent : formatNumber;
  const formatMean =
    difference && formatBase === formatNumber
      ? formatSigned
      : (value) => (difference && value > 0 ? "+" : "") + formatBase(value);
  const formatBound = (value) => formatBase(Number(value.toPrecision(3)));
  const isSignificant = difference && cell.low !== null && (cell.low > 0 || cell.high < 0);
  const interval =
    cell.low !== null && `${formatBound(cell.low)} to ${formatBound(cell.high)}`;
  return h(
    `td.figure.${isSignificant ? "clear" : ""}`,
    h("span", formatMean(cell.mean)),
    h("small", interval, cell.note && ` ${cell.note}`),
  );
}

function renderEvaluation(evaluation, params, roles) {
  if (!evaluation) {
    const text =
      "Evaluations play held-out seeds every eval.every steps. None has finished in this run.";
    return renderSection("Evaluation", null, h("p.note", text));
  }
  const { suites, suite, tags, rows, columns } = evaluation;
  const controls = h(
    "div.controls",
    suites.length > 1 &&
      renderSelect("suite", "Suite", suites, suite, (suite) => updateParams({ suite, tag: null })),
    h("span.muted", `${evaluation.sample}, with 95% intervals`),
  );
  const tagSelect = renderSelect("tag", "Episodes", [["", "All"], ...tags], params.tag, (tag) =>
    updateParams({ tag }),
  );
  const headings = [
    tags.length ? tagSelect : "",
    ...columns.map((column) => h("th.figure", h("span", makeTooltip(column.help), column.title))),
  ];
  const renderRow = (row, index) => [
    h("span", makeTooltip(row.help), row.key),
    ...columns.map((column) => renderEstimate(column.cells[index], row.key, column)),
  ];
  const note =
    columns.some((column) => column.difference) &&
    h("p.note", "A difference is in bold where its interval leaves out 0.");
  return renderSection(
    "Evaluation",
    controls,
    Boolean(evaluation.failures) && h("div.card.failure", h("p", evaluation.failures)),
    renderCharts(evaluation.charts, roles),
    renderTable(headings, rows.map(renderRow), "estimates"),
    note,
  );
}

/** A damaged file of episodes must not hide the charts. */
const errorToFindings = (error) => [{ key: "unchecked", title: error.message }];

export const overviewPage = {
  async load(params, { state, step, steps, game, model, error, seconds_left }) {
    const [data, findings] = await Promise.all([
      fetchData("overview", params),
      fetchData("findings", { run: params.run }).catch(errorToFindings),
    ]);
    return { ...data, findings, status: { state, step, steps, game, model, error, seconds_left } };
  },
  render(data, params) {
    const { status } = data;
    const title = h("div.title", h("h1", status.game || params.run), h("p.muted", status.model));
    const failure =
      status.error && h("div.card.failure", h("h3", "The run failed"), h("pre", status.error));
    if (!status.step) {
      return [
        title,
        failure,
        renderEmpty("No step has finished yet", "This page fills in as the run goes on."),
      ];
    }
    const roles = getLabels(data.results);
    return [
      title,
      failure,
      renderTiles(data),
      renderSection("Training", renderChartControls(), renderCharts(data.results, roles, "wide")),
      renderEvaluation(data.evaluation, params, roles),
      data.game.length > 0 &&
        renderSection("The game's own metrics", null, renderCharts(data.game)),
      data.learning.length > 0 &&
        renderSection("Learning", null, renderCharts(data.learning, roles)),
    ];
  },
};
