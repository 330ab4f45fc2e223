// Episodes that share a seed: a group side by side, and a trunk's branches as a tree.

import { renderAvatar } from "./conversation.js";
import { getColorStyle, h, renderSwitcher, svg } from "./dom.js";
import { renderEpisodeHeading } from "./episode.js";
import { formatSigned, getSignClass } from "./format.js";
import { buildEpisodeLink, getSeatValue, renderBadges, renderOutcome } from "./replays.js";
import { fetchData, linkWithParams } from "./router.js";

const ROW_HEIGHT = 30;
const LABEL_WIDTH = 250;

const computeMean = (values) =>
  values.length ? values.reduce((a, b) => a + b) / values.length : null;
const maxMagnitude = (values, minimum) =>
  values.reduce((a, b) => Math.max(a, Math.abs(b ?? 0)), minimum);

function getAdvantage(episode, seat) {
  return computeMean(
    episode.turns
      .filter((turn) => turn.seat === seat && turn.advantage !== null)
      .map((turn) => turn.advantage),
  );
}

/** Select the seat whose returns are shown: `requestedSeat`, else one with an advantage. */
function selectSeat(episodes, requestedSeat) {
  const seats = episodes.flatMap((episode) => episode.seats);
  const names = [...new Set(seats.map(({ seat }) => seat))].sort();
  const learningSeat = names.find(
    (name) => episodes.some((episode) => getAdvantage(episode, name)),
  );
  const seat = [
    requestedSeat,
    learningSeat,
    seats.find(({ player }) => player.startsWith("policy:"))?.seat,
    names[0],
  ].find((name) => names.includes(name));
  const items = names.map((name) => [
    [renderAvatar(name, names), name],
    linkWithParams({ of: name }),
    name === seat,
  ]);
  return { seat, names, picker: renderSwitcher("Seat", items, "eyes") };
}

function renderColumnHeader(episode, seat, scale, { step, id }) {
  const [seatReturn, advantage] = [
    getSeatValue(episode.returns, seat),
    getAdvantage(episode, seat),
  ];
  const name = episode.episode_id.slice(episode.group_id.length + 1);
  return h(
    `th.${episode.episode_id === id ? "current" : ""}`,
    h(
      "div.heading",
      h("a", { href: buildEpisodeLink("episode", { ...episode, step }) }, `Episode ${name}`),
      renderOutcome(episode, seat),
    ),
    h(
      "dl",
      h("dt", "Return"),
      h("dd", seatReturn === null ? "–" : formatSigned(seatReturn)),
      h("dt", "Advantage"),
      h(`dd.${getSignClass(advantage)}`, advantage === null ? "–" : formatSigned(advantage)),
    ),
    h("div.lead", h(`span.${getSignClass(advantage)}`, { "--size": Math.abs(advantage) / scale })),
    h("div.chips", renderBadges({ ...episode, branch_turn: null })),
  );
}

function renderTurnCell(turn, isShared, seat, names) {
  if (!turn) return h("td");
  return h(
    `td.${isShared ? "shared" : ""}.${turn.seat === seat ? "own" : ""}`,
    { ...getColorStyle(names.indexOf(turn.seat)), "data-help": turn.asked || null },
    h(
      "small",
      h("b", turn.seat),
      turn.role !== turn.seat && ` ${turn.role}`,
      turn.reward ? h(`span.${getSignClass(turn.reward)}`, ` ${formatSigned(turn.reward)}`) : null,
    ),
    h("p", turn.reply),
  );
}

export const groupPage = {
  tab: "replays",
  isStatic: () => true,
  load: (params) => fetchData("group", params),
  render({ episodes }, params) {
    const { seat, names, picker } = selectSeat(episodes, params.of);
    const getReturn = (episode) => getSeatValue(episode.returns, seat) ?? -Number.MAX_VALUE;
    const sorted = episodes.toSorted(
      (a, b) => getReturn(b) - getReturn(a) || getAdvantage(b, seat) - getAdvantage(a, seat),
    );
    const scale = maxMagnitude(
      episodes.map((episode) => getAdvantage(episode, seat)),
      1e-9,
    );
    const rows = Array.from(
      {
        length: maxMagnitude(
          episodes.map(({ turns }) => turns.length),
          0,
        ),
      },
      (_, index) => {
        const turns = sorted.map((episode) => episode.turns[index]);
        const isShared =
          turns.length > 1 &&
          turns.every(
            (turn) => turn && turn.seat === turns[0].seat && turn.reply === turns[0].reply,
          );
        return h(
          "tr",
          turns.map((turn) => renderTurnCell(turn, isShared, seat, names)),
        );
      },
    );
    const head = h(
      "thead",
      h(
        "tr",
        sorted.map((episode) => renderColumnHeader(episode, seat, scale, params)),
      ),
    );
    return [
      renderEpisodeHeading(
        "group",
        params,
        episodes.find((episode) => episode.episode_id === params.id),
      ),
      picker,
      h("div.card.scroll", h("table.siblings", head, h("tbody", rows))),
      h(
        "p.note",
        `These episodes share a seed, a task and a line-up. The best for ${seat} comes first, and turns that all share are faint. Point at a turn for its question. Where a seat's turns differ in advantage, this is their mean.`,
      ),
    ];
  },
};

function renderTree(episodes, seat, names, { step, id }) {
  const children = Map.groupBy(episodes, (episode) => episode.parent_episode_id);
  // The latest branch comes first, so that no lines cross.
  const getBranches = (trunk) =>
    (children.get(trunk.episode_id) ?? []).toSorted((a, b) => b.branch_turn - a.branch_turn);
  const rows = children.get(null).flatMap((trunk) => [trunk, ...getBranches(trunk)]);
  const getEndTurn = (episode) => (episode.turns.at(-1)?.turn ?? episode.branch_turn ?? 0) + 1;
  const turnCount = maxMagnitude(rows.map(getEndTurn), 1);
  const turnWidth = Math.max(
    24,
    Math.min(280, (Math.min(innerWidth, 1360) - LABEL_WIDTH - 120) / turnCount),
  );
  const [x, y] = [(turn) => 24 + turn * turnWidth, (row) => 50 + row * ROW_HEIGHT];
  const renderRow = (episode, row) => {
    const branchTurn = episode.branch_turn ?? 0;
    const parentRow = rows.findIndex((other) => other.episode_id === episode.parent_episode_id);
    const start =
      parentRow < 0
        ? `M${x(0)},${y(row)}`
        : `M${x(branchTurn)},${y(parentRow)}V${y(row) - 8}q0,8 8,8`;
    const [seatReturn, advantage] = [
      getSeatValue(episode.returns, seat),
      getAdvantage(episode, seat),
    ];
    const label =
      parentRow < 0
        ? "trunk"
        : episode.status !== "ok"
          ? episode.status
          : `return ${formatSigned(seatReturn)}`;
    const renderDot = (turn) =>
      svg("circle", {
        cx: x(turn.turn + 0.6),
        cy: y(row),
        r: Math.min(6, turnWidth / 2.6),
        ...getColorStyle(names.indexOf(turn.seat)),
        "data-help": `${turn.seat}: ${turn.reply}`,
      });
    return svg(
      `a.${parentRow < 0 ? "trunk" : "branch"}.${episode.episode_id === id ? "current" : ""}`,
      { href: buildEpisodeLink("episode", { ...episode, step }), "aria-label": episode.episode_id },
      svg("path", { d: `${start}H${x(getEndTurn(episode))}` }),
      episode.turns.map(renderDot),
      svg(
        "text",
        { x: x(getEndTurn(episode)) + 10, y: y(row) + 4 },
        label,
        advantage !== null &&
          svg(
            `tspan.${getSignClass(advantage)}`,
            { dx: 10 },
            `advantage ${formatSigned(advantage)}`,
          ),
      ),
    );
  };
  const labelInterval = Math.ceil(60 / turnWidth);
  const turnLabels = Array.from({ length: Math.ceil(turnCount / labelInterval) }, (_, index) =>
    svg("text.step", { x: x(index * labelInterval + 0.6), y: 20 }, `turn ${index * labelInterval}`),
  );
  return svg(
    "svg.branches",
    { width: x(turnCount) + LABEL_WIDTH, height: y(rows.length) - 6 },
    turnLabels,
    rows.map(renderRow),
  );
}

export const treePage = {
  tab: "replays",
  isStatic: () => true,
  load: (params) => fetchData("tree", params),
  render({ episodes }, params) {
    const { seat, names, picker } = selectSeat(episodes, params.of);
    return [
      renderEpisodeHeading("tree", params, { status: "trunk" }),
      picker,
      h("div.card.scroll", renderTree(episodes, seat, names, params)),
      h(
        "p.note",
        `A dot is a turn, in its seat's color, and a line opens its replay. The figures are ${seat}'s.`,
      ),
    ];
  },
};
