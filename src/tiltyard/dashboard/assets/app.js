// Renders the page that the URL names, and polls for changes while a run is live.

import { comparePage } from "./compare.js";
import { h, renderEmpty, renderSwitcher } from "./dom.js";
import { beforeAfterPage, episodePage } from "./episode.js";
import { formatCount } from "./format.js";
import { healthPage } from "./health.js";
import { leaguePage } from "./league.js";
import { overviewPage } from "./overview.js";
import { groupPage, treePage } from "./related.js";
import { replaysPage } from "./replays.js";
import { ApiError, buildLink, fetchData, getRoute, setDefaultRun } from "./router.js";
import { renderState, runsPage } from "./runs.js";
import { systemPage } from "./system.js";
import { hideTooltip } from "./tooltip.js";

// A page has `load(params, status)` and `render(data, params)`.
// It is not reloaded while `isStatic(params)` is true.
const PAGES = {
  runs: runsPage,
  overview: overviewPage,
  health: healthPage,
  replays: replaysPage,
  episode: episodePage,
  group: groupPage,
  tree: treePage,
  twins: beforeAfterPage,
  league: leaguePage,
  system: systemPage,
  compare: comparePage,
};
const TABS = ["Overview", "Health", "Replays", "League", "System", "Compare"];
const POLL_MS = 2000;
// A stalled run changes no file, so its page is also reloaded at this interval.
const STALE_MS = 30000;

const main = document.querySelector("main");
let currentView = {};
let navigationCount = 0;

async function resolveRoute() {
  if (!getRoute().params.run) {
    const runs = (await fetchData("runs")).runs;
    if (runs.length === 1 && getRoute().page !== "runs") setDefaultRun(runs[0].name);
  }
  const { page, params } = getRoute();
  const pageName = Object.hasOwn(PAGES, page) ? page : "overview";
  return { name: params.run || pageName === "compare" ? pageName : "runs", params };
}

async function updateView(isNavigation) {
  const navigationId = isNavigation ? ++navigationCount : navigationCount;
  if (isNavigation) main.setAttribute("aria-busy", "true");
  let nextView = {
    hash: location.hash,
    name: "runs",
    params: getRoute().params,
    loadTime: Date.now(),
  };
  try {
    nextView = { ...nextView, ...(await resolveRoute()) };
    const page = PAGES[nextView.name];
    if (nextView.params.run && nextView.name !== "runs")
      nextView.status = await fetchData("status", { run: nextView.params.run });
    if (isNavigation || needsReload(page, nextView))
      nextView.data = await page.load(nextView.params, nextView.status);
  } catch (error) {
    if (!(error instanceof ApiError))
      return void (document.getElementById("offline").hidden = false);
    nextView.problem = error.message;
  }
  if (navigationId !== navigationCount) return;
  document.getElementById("offline").hidden = true;
  renderHeader(nextView);
  if (isNavigation || ((nextView.data || nextView.problem) && !isInUse())) renderPage(nextView);
}

function needsReload(page, { status, params, hash }) {
  if (currentView.problem || hash !== currentView.hash) return true;
  if (page.isStatic?.(params)) return false;
  const hasChanged = String(status?.revision) !== String(currentView.status?.revision);
  return hasChanged || page.isMultiRun || Date.now() - currentView.loadTime > STALE_MS;
}

/** Return whether rendering would interrupt typing, a selection, an open menu or a click. */
function isInUse() {
  const hasEdits = [...main.querySelectorAll("input:not([type=checkbox])")].some(
    (input) => input.value !== input.defaultValue,
  );
  const openSelector = CSS.supports("selector(:open)") ? "select:open" : "select:focus";
  return hasEdits || !getSelection().isCollapsed || main.querySelector(`${openSelector}, :active`);
}

function renderPage(nextView) {
  nextView.content = JSON.stringify([nextView.hash, nextView.data, nextView.problem]);
  if (nextView.content !== currentView.content) {
    const focusedName = main.contains(document.activeElement) && document.activeElement.name;
    const openIds = [...main.querySelectorAll("details[open][id]")].map((details) => details.id);
    const page = nextView.problem
      ? renderEmpty("This cannot be shown", nextView.problem)
      : PAGES[nextView.name].render(nextView.data, nextView.params);
    main.replaceChildren(h(`div.page.${nextView.name}`, page));
    if (nextView.name !== currentView.name || nextView.params.after !== currentView.params.after)
      scrollTo(0, 0);
    if (nextView.hash !== currentView.hash) hideTooltip();
    if (focusedName) document.getElementsByName(focusedName)[0]?.focus({ preventScroll: true });
    for (const id of openIds) document.getElementById(id)?.setAttribute("open", "");
  }
  main.setAttribute("aria-busy", "false");
  currentView = nextView;
}

function renderHeader({ name, params, status }) {
  const run = name === "runs" ? null : params.run;
  const currentTab = PAGES[name].tab ?? name;
  const buildTab = (title) => [
    title,
    buildLink(title.toLowerCase()),
    title.toLowerCase() === currentTab,
  ];
  const header = h(
    "div.bar",
    h(
      "a.brand",
      { href: "#/runs", title: "All runs" },
      h("img", { src: "icon.svg", alt: "" }),
      h("span", "Tiltyard"),
    ),
    run && h("span.run", run),
    run && renderSwitcher("Pages", TABS.map(buildTab), "tabs"),
    status && h("span.status", renderState(status), h("span", `step ${formatCount(status.step)}`)),
  );
  const container = document.getElementById("top");
  const [oldParts, newParts] = [container.firstChild, header].map(
    (bar) => [...(bar?.children ?? [])],
  );
  // A new step leaves the tabs in place, since one may be pressed or have the focus.
  if (oldParts.length !== newParts.length) container.replaceChildren(header);
  else
    oldParts.forEach((part, i) => part.isEqualNode(newParts[i]) || part.replaceWith(newParts[i]));
  document.title = [run, currentTab[0].toUpperCase() + currentTab.slice(1), "Tiltyard"]
    .filter(Boolean)
    .join(" · ");
}

async function pollServer() {
  try {
    const isLoading =
      main.getAttribute("aria-busy") === "true" && document.getElementById("offline").hidden;
    if (!document.hidden && !isLoading) await updateView(false);
  } finally {
    setTimeout(pollServer, POLL_MS);
  }
}

addEventListener("hashchange", () => updateView(true));
updateView(true);
setTimeout(pollServer, POLL_MS);
