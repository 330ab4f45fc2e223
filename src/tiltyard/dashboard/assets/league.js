import { renderCharts } from "./chart.js";
import { h, renderEmpty, renderSection, renderSelect, renderSwitcher, renderTable } from "./dom.js";
import { formatCount, formatRange, formatSigned, pluralize } from "./format.js";
import { buildLink, fetchData, linkWithParams, updateParams } from "./router.js";

const NO_ANCHOR_NOTE =
  "There are no ratings: the policies only met each other, and both change. " +
  "Add an opponent that stays the same, such as league:<policy>, or base in an evaluation's suite.";

function renderHeading({ player, span, rating }, caption, unit = "v") {
  const name = span ? `${unit}${formatRange(span)}` : player;
  const elo = rating && `Elo ${formatSigned(Math.round(rating.elo))}`;
  return h("th", caption && h("small", caption), h("span", name), elo && h("small", elo));
}

function renderCrossTable({ game, periods, opponents, cells }, measure) {
  const maxReward = Math.max(1e-9, ...cells.flat().map((cell) => Math.abs(cell?.reward ?? 0)));
  const renderCell = (cell, period, opponent) => {
    if (!cell) return h("td.unplayed");
    const value = cell[measure];
    const margin = value === null ? 0 : measure === "reward" ? value / maxReward : 2 * value - 1;
    const [first, last] = period.span;
    const filters = {
      game,
      first,
      last,
      player: period.player,
      opponent: opponent.player,
      members: opponent.span?.join("-"),
    };
    const text =
      value === null
        ? "–"
        : measure === "reward"
          ? formatSigned(Number(value.toFixed(2)))
          : `${Math.round(100 * value)}%`;
    const scoredCount =
      measure === "win_rate" && cell.scored < cell.games && `${formatCount(cell.scored)} of `;
    const style = {
      "--color": `var(--color-${margin < 0 ? 1 : 0})`,
      "--strength": `${Math.round(75 * Math.abs(margin) ** 0.8)}%`,
    };
    return h(
      "td",
      h(
        "a",
        { href: buildLink("replays", filters), ...style },
        h("b", text),
        h("small", scoredCount, pluralize(cell.games, "game")),
      ),
    );
  };
  const isSinglePolicy = periods.every(({ player }) => player === periods[0].player);
  const renderRow = (opponent, row) => [
    renderHeading(opponent, opponent.span && opponent.player),
    ...periods.map((period, column) => renderCell(cells[row][column], period, opponent)),
  ];
  const corner = h(
    "th.corner",
    isSinglePolicy && h("small", periods[0].player),
    h("span", "at steps"),
  );
  return renderTable(
    [
      corner,
      ...periods.map((period) => renderHeading(period, !isSinglePolicy && period.player, "")),
    ],
    opponents.map(renderRow),
    "cross",
  );
}

export const leaguePage = {
  load: (params) => fetchData("league", { run: params.run, game: params.game }),
  render(data, params) {
    if (!data.periods.length) {
      return renderEmpty(
        "No policy has met another player yet",
        "Ratings need games with two sides: a policy, and a league member, a script or another model. " +
          "Seat one in [players], such as league:main, or in an evaluation's suite.",
      );
    }
    const isScored = data.cells.flat().some((cell) => cell && cell.win_rate !== null);
    const measure = params.measure === "reward" || !isScored ? "reward" : "win_rate";
    const measureSwitcher = renderSwitcher("Measure", [
      ["Win rate", linkWithParams({ measure: null }), measure === "win_rate"],
      ["Return", linkWithParams({ measure: "reward" }), measure === "reward"],
    ]);
    const gameSelect =
      data.games.length > 1 &&
      renderSelect("game", "Game", data.games, data.game, (game) => updateParams({ game }));
    const unratedNote = h(
      "p.note",
      isScored ? NO_ANCHOR_NOTE : "There are no ratings, since the games have no scores that count.",
    );
    const note = `The policy's ${measure === "reward" ? "mean return" : "win rate"} against each opponent, in training and evaluation. A cell opens its games.`;
    return [
      renderSection(
        "Ratings over time",
        gameSelect,
        data.ratings ? renderCharts([data.ratings], [], "wide") : unratedNote,
      ),
      renderSection(
        "Cross table",
        isScored && measureSwitcher,
        renderCrossTable(data, measure),
        h("p.note", note),
      ),
    ];
  },
};
