// An episode's events and turns, in order. The server has already filtered a seat's view.

import { getColorStyle, h, makeTooltip } from "./dom.js";
import {
  formatNumber,
  formatPercent,
  formatPlayer,
  formatSigned,
  getSignClass,
  pluralize,
} from "./format.js";
import { fetchData, getRoute } from "./router.js";

export function renderAvatar(seat, names) {
  return h(
    "span.avatar",
    { ...getColorStyle(names.indexOf(seat)), "aria-hidden": "true" },
    [...seat][0] ?? "",
  );
}

export function renderReward({ value, reason, illegal, details }) {
  const detailsCode = details && [" ", h("code", details)];
  return h(
    "li.reward",
    h(`b.${getSignClass(value)}`, formatSigned(value)),
    h("span", illegal && h("span.chip.bad", "illegal"), " ", reason, detailsCode),
  );
}

export function renderConversation(episode) {
  const { timeline } = episode;
  const branchIndex = timeline.findIndex((item) => item.inherited === false);
  const renderItem = (item, index) => [
    index === branchIndex &&
      episode.parent_episode_id &&
      h("li.fork", "The branch leaves its trunk here"),
    item.kind === "turn" ? renderTurn(item, episode) : renderEvent(item),
  ];
  const noTurnsNote =
    !episode.has_turns &&
    h(
      "li.note",
      "This episode has no recorded turns. With record.fraction below 1, only some groups keep theirs.",
    );
  return h("ol.card.conversation", noTurnsNote, timeline.map(renderItem));
}

const trimText = (text) => text.replace(/^\n+/, "").trimEnd();

function renderEvent({ text, to }) {
  if (to === null) return h("li.event", h("p", text));
  const audience =
    getRoute().params.seat ? "private" : to.length ? `only ${to.join(", ")}` : "no seat";
  return h("li.event.private", h("p", text, " ", h("span.audience", audience)));
}

function renderTurn(item, episode) {
  const {
    seat,
    role,
    reply,
    reasoning,
    tool_calls,
    odds: probability,
    advantage = null,
    rewards = [],
  } = item;
  const badges = [
    item.cut_off && h("span.chip.warn", "cut off"),
    probability !== null &&
      h(
        "span.chip",
        makeTooltip("How likely the player was to make this choice."),
        `${formatPercent(Number(probability.toPrecision(2)))} likely`,
      ),
    advantage !== null &&
      h(
        `span.chip.${getSignClass(advantage)}`,
        makeTooltip(
          "How much better this did than its siblings. Above 0, training makes it more likely.",
        ),
        `advantage ${formatSigned(advantage)}`,
      ),
  ];
  return h(
    "li.turn",
    getColorStyle(episode.names.indexOf(seat)),
    renderAvatar(seat, episode.names),
    h(
      "div.said",
      h(
        "div.who",
        h("b", seat),
        role && role !== seat && h("span.role", role),
        item.player && h("span.muted", formatPlayer(item)),
      ),
      h("p.asked", item.asked),
      reasoning
        ? h("div.reasoning", h("h4", "Private reasoning"), h("p", trimText(reasoning)))
        : null,
      h(
        "div.answer",
        (reply || !tool_calls.length) && h("p.reply", trimText(reply) || h("i.muted", "no text")),
        badges,
      ),
      tool_calls.map((call) => h("pre.call", call)),
      rewards.length > 0 && h("ul.rewards", rewards.map(renderReward)),
      h(
        "details.inspect",
        { ontoggle: (event) => loadTurnDetails(event.target, item, episode) },
        h("summary", "Prompt and tokens"),
      ),
    ),
  );
}

async function loadTurnDetails(details, { seat, seat_turn }, { step, episode_id }) {
  if (!details.open) return;
  const request = fetchData("turn", {
    run: getRoute().params.run,
    step,
    id: episode_id,
    seat,
    seat_turn,
  });
  const content = await request.then(renderTurnDetails, (error) => h("p.note", error.message));
  details.replaceChildren(details.firstChild, h("div.exact", content));
}

function renderTurnDetails({
  messages,
  choices,
  pattern,
  schema,
  tools,
  temperature,
  prompt,
  prompt_tokens,
  tokens,
}) {
  const renderBlock = (title, text) => text && [h("h4", title), h("pre", text)];
  return [
    messages.map(({ role, content, extra }) => renderBlock(role, [content, extra && `\n${extra}`])),
    choices && [
      h("h4", "Choices"),
      h(
        "div.chips",
        choices.map((choice) => h("span.chip", choice)),
      ),
    ],
    renderBlock("Pattern", pattern),
    renderBlock("Schema", schema),
    renderBlock("Tools", tools),
    tokens.length > 0 && [
      h(
        "h4",
        `Reply: ${pluralize(tokens.length, "token")} at temperature ${formatNumber(temperature)}`,
      ),
      h("p.tokens", tokens.map(renderToken)),
      h(
        "p.note",
        "The stronger a token's color, the less likely it was. Point at one for its probability.",
      ),
    ],
    prompt &&
      h(
        "details",
        h("summary", `As the model read it: ${pluralize(prompt_tokens, "token")}`),
        h("pre", prompt),
      ),
  ];
}

function renderToken({ id, text, probability, reasoning }) {
  const label =
    probability === null
      ? "Forced, to end the reasoning"
      : `Probability ${formatPercent(probability)}`;
  const intensity =
    probability === null ? 0 : Math.min(1, Math.sqrt(-Math.log(Math.min(1, probability)) / 9));
  const attributes = {
    "data-help": `${label}\nToken ${id}`,
    "--strength": `${Math.round(70 * intensity)}%`,
  };
  return h(
    `span.${reasoning ? "thought" : ""}`,
    attributes,
    text === null ? ` ${id} ` : text.replaceAll("\n", "↵\n") || "·",
  );
}
