import { renderChartControls, renderCharts } from "./chart.js";
import { h, renderSection } from "./dom.js";
import { pluralize } from "./format.js";
import { buildLink, fetchData } from "./router.js";

// The findings that link to their episodes, by the prefix of their key.
const OUTCOMES = ["dropped", "illegal", "cut_off"];

function renderFinding({ key, title, evidence, cause, fix, detail }) {
  const outcome = OUTCOMES.find((name) => key.startsWith(name));
  return h(
    "article.card.finding",
    h(
      "div.heading",
      h("h3", title),
      outcome && h("a.button", { href: buildLink("replays", { outcome }) }, "See the episodes"),
    ),
    h("p", evidence),
    h("dl", h("dt", "Likely cause"), h("dd", cause), h("dt", "What to change"), h("dd", fix)),
    detail ? h("pre", detail) : null,
  );
}

function renderNoFindings(step) {
  const checkNames =
    "entropy, untried moves, signal, cut-off replies, illegal moves, dropped episodes, the gap between sampler and learner, waiting and silence";
  const text = step
    ? `The checks cover ${checkNames}. Those that need a trend wait for enough steps.`
    : "No step has finished yet.";
  return h("article.card.finding.clear", h("h3", "Nothing looks wrong"), h("p", text));
}

export const healthPage = {
  async load(params, { step }) {
    const [findings, charts] = await Promise.all([
      fetchData("findings", { run: params.run }),
      fetchData("health", params),
    ]);
    return { findings, charts, step };
  },
  render: ({ findings, charts, step }) => [
    renderSection(
      findings.length ? pluralize(findings.length, "warning") : "Health",
      null,
      findings.length ? findings.map(renderFinding) : renderNoFindings(step),
    ),
    charts.length > 0 &&
      renderSection("What is measured", renderChartControls(), renderCharts(charts)),
  ],
};
