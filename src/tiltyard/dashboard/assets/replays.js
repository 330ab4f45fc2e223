import { h, renderEmpty, renderSection, renderSelect, renderSwitcher } from "./dom.js";
import { formatCount, formatNumber, formatPlayer, formatSigned, getSignClass } from "./format.js";
import { buildLink, fetchData, linkWithParams, updateParams } from "./router.js";

const OUTCOME_LABELS = {
  won: "Won",
  drew: "Drew",
  lost: "Lost",
  gained: "Return above 0",
  paid: "Return below 0",
  truncated: "Truncated",
  dropped: "Dropped",
  branched: "Branched",
  illegal: "An illegal move",
  cut_off: "A reply cut off",
};
const FILTERS = [
  "first",
  "last",
  "split",
  "game",
  "role",
  "player",
  "outcome",
  "tag",
  "text",
  "opponent",
];

export const buildEpisodeLink = (page, { step, episode_id }, params) =>
  buildLink(page, { step, id: episode_id, ...params });

/** Render badges for an episode that is dropped, a trunk, a branch or truncated. */
export function renderBadges({ status, truncated, branch_turn }) {
  return [
    status !== "ok" && h(`span.chip.${status === "trunk" ? "" : "bad"}`, status),
    branch_turn !== null && h("span.chip", `branch at turn ${branch_turn}`),
    truncated && h("span.chip.warn", "truncated"),
  ];
}

export const getSeatValue = (valuesBySeat, seat) =>
  Object.hasOwn(valuesBySeat, seat) ? valuesBySeat[seat] : null;

export function renderOutcome({ scores }, seat) {
  const score = getSeatValue(scores, seat);
  return (
    score !== null &&
    h(
      `span.verdict.${getSignClass(score - 0.5)}`,
      score === 1 ? "won" : score === 0 ? "lost" : "drew",
    )
  );
}

function renderFilters(options, params) {
  const makeSetter = (name) => (value) => updateParams({ [name]: value, after: null });
  const renderInput = (name, label, attributes) => {
    const onchange = (event) => makeSetter(name)(event.target.value);
    return h(
      `label.field.${name}`,
      h("span", label),
      h("input", { name, value: params[name], onchange, ...attributes }),
    );
  };
  const renderChoice = (name, label, values = options[name]) =>
    (values.length > 1 || params[name]) &&
    renderSelect(name, label, [["", "Any"], ...values], params[name], makeSetter(name));
  return h(
    "div.card.filters",
    renderInput("text", "Search", {
      type: "search",
      placeholder: "Replies, reasoning, events and errors",
    }),
    renderInput("first", "From step", { type: "number", min: 0 }),
    renderInput("last", "To step", { type: "number", min: 0 }),
    renderChoice("split", "Split"),
    renderChoice("game", "Game"),
    renderChoice("role", "Role"),
    renderChoice("player", "Player"),
    renderChoice(
      "outcome",
      "Outcome",
      options.outcome.map((name) => [name, OUTCOME_LABELS[name]]),
    ),
    renderChoice("tag", "Tag"),
  );
}

/** Seats with the same player and the same result are rendered as one side. */
function renderSides(episode) {
  const getSideKey = (seat) =>
    JSON.stringify([
      formatPlayer(seat),
      getSeatValue(episode.returns, seat.seat),
      getSeatValue(episode.scores, seat.seat),
    ]);
  return [...Map.groupBy(episode.seats, getSideKey).values()].map((seats) => {
    const seatReturn = getSeatValue(episode.returns, seats[0].seat);
    return h(
      "li",
      h("b.gain", seatReturn === null ? "–" : formatSigned(seatReturn)),
      renderOutcome(episode, seats[0].seat) ||
        (Object.keys(episode.scores).length > 0 && h("span.verdict")),
      h("span.roles", [...new Set(seats.map((seat) => seat.role))].sort().join(", ")),
      h("span.muted", formatPlayer(seats[0])),
    );
  });
}

function renderSummary({ snippet, ending, metrics }) {
  if (snippet) return [snippet[0], h("mark", snippet[1]), snippet[2]];
  return (
    ending.join(" ") ||
    Object.entries(metrics)
      .map(([name, value]) => `${name} ${formatNumber(value)}`)
      .join(" · ")
  );
}

function renderRow(episode) {
  const tags = Object.entries(episode.tags).map(([name, value]) =>
    h("span.chip", `${name}=${value}`),
  );
  return h(
    "a.result",
    { href: buildEpisodeLink("episode", episode) },
    h("div.when", h("b", `Step ${formatCount(episode.step)}`), h("code", episode.episode_id)),
    h("ul.sides", renderSides(episode)),
    h("div.gist", h("p", renderSummary(episode)), h("div.chips", renderBadges(episode), tags)),
  );
}

export const replaysPage = {
  // A search may read the whole run, which is too much to repeat at each step.
  isStatic: ({ text, outcome }) => text || ["illegal", "cut_off"].includes(outcome),
  load: (params) => fetchData("replays", params),
  render({ episodes, next, recorded, options }, params) {
    if (!recorded)
      return renderEmpty(
        "No episodes are recorded yet",
        "A run writes them once a minute, and at each checkpoint.",
      );
    const isOldestFirst = params.order === "oldest";
    const opponentLabel =
      `against ${params.opponent}${params.members ? ` v${params.members}` : ""}`;
    const controls = h(
      "div.controls",
      params.opponent &&
        h(
          "a.chip.removable",
          { href: linkWithParams({ opponent: null, members: null, after: null }) },
          opponentLabel,
        ),
      FILTERS.some((name) => params[name]) &&
        h("a", { href: buildLink("replays") }, "Clear filters"),
      options.evaluations > 1 &&
        params.split !== "eval" &&
        h(
          "a",
          { href: buildLink("replays", { split: "eval" }) },
          "Seeds that were played before and after",
        ),
      renderSwitcher("Order", [
        ["Newest", linkWithParams({ order: null, after: null }), !isOldestFirst],
        ["Oldest", linkWithParams({ order: "oldest", after: null }), isOldestFirst],
      ]),
    );
    const pagination = h(
      "div.controls.pages",
      params.after && h("a.button", { href: linkWithParams({ after: null }) }, "First page"),
      next && h("a.button", { href: linkWithParams({ after: next }) }, "Next page"),
    );
    const list = episodes.length
      ? h("div.card.results", episodes.map(renderRow))
      : renderEmpty("No episode fits these filters");
    return renderSection("Replays", controls, renderFilters(options, params), list, pagination);
  },
};
