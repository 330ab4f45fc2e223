import { renderAvatar, renderConversation, renderReward } from "./conversation.js";
import { h, renderEmpty, renderSelect, renderSwitcher } from "./dom.js";
import { formatCount, formatNumber, formatPlayer, formatSigned } from "./format.js";
import { getSeatValue, renderBadges, renderOutcome } from "./replays.js";
import { ApiError, buildLink, fetchData, linkWithParams, updateParams } from "./router.js";

/** Render an episode's title and the links to its views. */
export function renderEpisodeHeading(
  currentPage,
  { step, id },
  { status, parent_episode_id } = {},
) {
  const isEvaluation = id.startsWith("eval-");
  const views = [
    ["Replay", "episode"],
    !isEvaluation && ["Group", "group"],
    (parent_episode_id || status === "trunk") && ["Branches", "tree"],
    isEvaluation && ["Before and after", "twins"],
  ].filter(Boolean);
  return h(
    "div.heading",
    h("div.title", h("h1", `Step ${formatCount(Number(step))}`), h("code.muted", id)),
    renderSwitcher(
      "Views",
      views.map(([title, page]) => [title, buildLink(page, { step, id }), page === currentPage]),
    ),
  );
}

function renderViewpoints(names, seat) {
  const items = names.map((name) => [
    [renderAvatar(name, names), name],
    linkWithParams({ seat: name }),
    name === seat,
  ]);
  return renderSwitcher(
    "Point of view",
    [["From above", linkWithParams({ seat: null }), !seat], ...items],
    "eyes",
  );
}

const renderPanel = (title, ...content) => h("div.card.panel", h("h3", title), content);

function renderEntries(title, entries) {
  return (
    entries.length > 0 &&
    renderPanel(
      title,
      h(
        "dl",
        entries.map(([name, value]) => [h("dt", name), h("dd", value)]),
      ),
    )
  );
}

function renderSeats(episode) {
  const renderSeat = (seat) => {
    const seatReturn = getSeatValue(episode.returns, seat.seat);
    const rewards = episode.rewards.filter((reward) => reward.seat === seat.seat);
    const isOutcomeOnly =
      rewards.length === 1 && rewards[0].reason === "outcome" && rewards[0].value === seatReturn;
    return h(
      "li.seat",
      renderAvatar(seat.seat, episode.names),
      h(
        "div",
        h("b", seat.seat),
        " ",
        seat.role !== seat.seat && h("span.role", seat.role),
        h("small", formatPlayer(seat)),
      ),
      h(
        "div.outcome",
        renderOutcome(episode, seat.seat),
        h("b.gain", seatReturn === null ? "–" : formatSigned(seatReturn)),
      ),
      rewards.length > 0 && !isOutcomeOnly && h("ul.rewards", rewards.map(renderReward)),
    );
  };
  return renderPanel(
    "Seats and returns",
    h("div.chips", renderBadges(episode)),
    h("ul", episode.seats.map(renderSeat)),
  );
}

function renderDetails(episode) {
  const renderCollapsed = (title, content) => h("details.card.panel", h("summary", title), content);
  return [
    renderSeats(episode),
    renderEntries(
      "Metrics",
      Object.entries(episode.metrics).map(([name, value]) => [name, formatNumber(value)]),
    ),
    renderEntries("Tags", Object.entries(episode.tags)),
    renderEntries("Luck", [
      ["seed", episode.seed],
      ...episode.draws.map((draw) => [draw.key, draw.value]),
    ]),
    episode.task && renderCollapsed("Task", h("pre", episode.task)),
    episode.calls.map((call) => renderCollapsed(`Call: ${call.key}`, h("pre", call.result))),
  ];
}

function renderSeatNote(seat) {
  const text =
    "Its own prompts and replies, and the events that the game showed it. Roles, players, rewards and luck are left out unless an event tells them.";
  return renderPanel(`What ${seat} knew`, h("p.muted", text));
}

const renderFailure = ({ error, status, penalized_seats }) =>
  error &&
  h(
    "div.card.failure",
    h("h3", `Dropped: ${status}`),
    penalized_seats?.length > 0 && h("p", `Trained as a loss for ${penalized_seats.join(", ")}.`),
    h("pre", error),
  );

export const episodePage = {
  tab: "replays",
  isStatic: () => true,
  load: (params) => fetchData("episode", params),
  render: (data, params) => [
    renderEpisodeHeading("episode", params, data),
    renderViewpoints(data.names, params.seat),
    renderFailure(data),
    h(
      "div.replay",
      renderConversation(data),
      h("aside", params.seat ? renderSeatNote(params.seat) : renderDetails(data)),
    ),
  ],
};

export const beforeAfterPage = {
  tab: "replays",
  isStatic: () => true,
  async load({ run, id, seat, before, later }) {
    const repeats = await fetchData("twins", { run, id });
    if (!repeats.length) throw new ApiError("No evaluation is recorded yet.");
    const findByStep = (step) => repeats.find((repeat) => String(repeat.step) === step);
    const selected = [findByStep(before) ?? repeats[0], findByStep(later) ?? repeats.at(-1)];
    // A suite that was added later has no episode at the first steps.
    const loadEpisode = (repeat) =>
      fetchData("episode", { run, seat, ...repeat }).catch((error) => ({
        ...repeat,
        problem: error.message,
      }));
    return {
      steps: repeats.map((repeat) => String(repeat.step)),
      episodes: await Promise.all(selected.map(loadEpisode)),
    };
  },
  render({ steps, episodes }, params) {
    const renderSide = (episode, name, label) =>
      h(
        "div.twin",
        renderSelect(
          name,
          label,
          steps.map((step) => [step, `step ${step}`]),
          String(episode.step),
          (step) => updateParams({ [name]: step }),
        ),
        episode.problem
          ? renderEmpty("This step has no such episode", episode.problem)
          : [
              !params.seat && renderSeats(episode),
              renderFailure(episode),
              renderConversation(episode),
            ],
      );
    return [
      renderEpisodeHeading("twins", params),
      renderViewpoints(episodes.find((episode) => episode.names)?.names ?? [], params.seat),
      h(
        "div.pair",
        renderSide(episodes[0], "before", "Before"),
        renderSide(episodes[1], "later", "After"),
      ),
    ];
  },
};
