// Line charts over steps. A click opens that step's replays, and a drag zooms in.

import { getColorStyle, h, makeTooltip, renderSwitcher, svg } from "./dom.js";
import { formatCount, formatNumber, formatPercent } from "./format.js";
import { buildLink, getRoute, linkWithParams, updateParams } from "./router.js";
import { hideTooltip, showTooltip } from "./tooltip.js";

const MARGIN = { left: 46, right: 12, top: 10, bottom: 24 };
const MIN_POINTS_TO_SMOOTH = 30;
const MAX_DOTS = 30;
const MAX_WHISKERS = 12;
const DRAG_PIXELS = 8;

const resizeObserver = new ResizeObserver((entries) => {
  for (const { target, contentRect } of entries) {
    if (target.isConnected) target.replaceChildren(renderPlot(target.chart, contentRect));
    else resizeObserver.unobserve(target);
  }
});

export const getLabels = (charts) => [
  ...new Set(charts.flatMap(({ lines }) => lines.map(({ label }) => label))),
];

/** Render `charts` in a grid. Each of `labels` has the same color in every chart. */
export function renderCharts(charts, labels = [], className = "") {
  return h(
    `div.charts.${className}`,
    charts.map((chart) => renderChart(chart, labels)),
  );
}

const renderNote = (note) => Boolean(note) && h("small", note);

function renderChart(chart, labels) {
  const chartLabels = getLabels([chart]);
  const colorOrder = chartLabels.some((label) => labels.includes(label))
    ? [...new Set([...labels, ...chartLabels])]
    : chartLabels;
  const isSmoothed = getRoute().params.smooth !== "no" && chart.noisy;
  const formatValue = chart.share ? formatPercent : formatNumber;
  const lines = chart.lines.map((line) => ({
    ...line,
    colorStyle: getColorStyle(colorOrder.indexOf(line.label)),
    trend:
      isSmoothed && line.values.length >= MIN_POINTS_TO_SMOOTH ? smoothValues(line.values) : null,
  }));
  const area = h("div.plot");
  area.chart = { ...chart, lines, formatValue };
  resizeObserver.observe(area);
  const renderLegendItem = (line) =>
    h(
      "li",
      line.colorStyle,
      h("span", line.label),
      h("b", formatValue(line.values.at(-1))),
      renderNote(line.notes?.at(-1)),
    );
  const hasBaseline = lines.some((line) => line.baseline !== null);
  return h(
    "figure.card.chart",
    h("figcaption", h("h3", h("span", makeTooltip(chart.help), chart.title))),
    area,
    h(
      "ul.legend",
      lines.map(renderLegendItem),
      hasBaseline && h("li.dashed", h("span", "base model")),
    ),
  );
}

export function renderChartControls() {
  const { first, last, smooth } = getRoute().params;
  const unzoomedLink = linkWithParams({ first: null, last: null });
  return h(
    "div.controls",
    (first || last) &&
      h("a.chip.removable", { href: unzoomedLink }, `Steps ${first ?? 0} to ${last ?? "the end"}`),
    renderSwitcher("Smoothing", [
      ["Smooth", linkWithParams({ smooth: null }), smooth !== "no"],
      ["Raw", linkWithParams({ smooth: "no" }), smooth === "no"],
    ]),
  );
}

/** Return a centered, triangularly weighted moving average of `values`, which does not lag. */
function smoothValues(values) {
  const radius = Math.round(values.length / 16);
  return values.map((_, center) => {
    let [sum, weightSum] = [0, 0];
    for (let index = center - radius; index <= center + radius; index++) {
      const weight = index in values ? radius + 1 - Math.abs(index - center) : 0;
      sum += weight * (values[index] ?? 0);
      weightSum += weight;
    }
    return sum / weightSum;
  });
}

/** Return round values that cover `low` to `high`, at least `minInterval` apart. */
function computeTicks(low, high, maxCount, minInterval = 0) {
  const roughInterval = Math.max((high - low) / maxCount, minInterval);
  const power = 10 ** Math.floor(Math.log10(roughInterval));
  const interval = [1, 2, 5, 10].find((digit) => digit * power >= roughInterval) * power;
  const [first, last] = [Math.floor(low / interval + 1e-9), Math.ceil(high / interval - 1e-9)];
  return Array.from({ length: last - first + 1 }, (_, index) => (first + index) * interval);
}

function computeExtent(lists) {
  const values = lists.flat(2).filter(Number.isFinite);
  return values.length ? [Math.min(...values), Math.max(...values)] : [0, 0];
}

function computeValueTicks({ lines, share }, height) {
  let [low, high] = computeExtent(
    lines.map((line) => [line.values, line.low, line.high, line.baseline]),
  );
  if (high - low <= 1e-9 * Math.abs(high))
    [low, high] = [Math.min(0, 2 * low), Math.max(0, 2 * high) || +(low === 0)];
  if (share) [low, high] = [Math.max(0, low), Math.min(1, high)];
  return computeTicks(low, high, Math.max(4, height / 45));
}

function renderPlot(chart, { width, height }) {
  const [left, right, top, bottom] = [
    MARGIN.left,
    width - MARGIN.right,
    MARGIN.top,
    height - MARGIN.bottom,
  ];
  let [first, last] = computeExtent(chart.lines.map((line) => line.steps));
  if (first === last) [first, last] = [Math.max(0, first - 1), last + 1];
  const valueTicks = computeValueTicks(chart, height);
  const [low, high] = [valueTicks[0], valueTicks.at(-1)];
  const x = (step) => left + ((step - first) / (last - first)) * (right - left);
  const y = (value) =>
    bottom - ((Math.min(high, Math.max(low, value)) - low) / (high - low)) * (bottom - top);
  const pixelToStep = (pixel) => first + ((pixel - left) / (right - left)) * (last - first);
  const steps = computeTicks(first, last, Math.max(2, width / 80), 1).filter(
    (step) => first <= step && step <= last,
  );
  const renderRule = (className, value, attributes) =>
    svg(`line.${className}`, { x1: left, x2: right, y1: y(value), y2: y(value), ...attributes });
  const svgElement = svg(
    "svg",
    { width, height, role: "img", "aria-label": `${chart.title}, steps ${first} to ${last}` },
    valueTicks.map((tick) => [
      renderRule(tick === 0 ? "zero" : "grid", tick),
      svg("text.level", { x: left - 8, y: y(tick) + 4 }, chart.formatValue(tick)),
    ]),
    steps.map((step) =>
      svg(
        "text.step",
        { x: Math.min(x(step), width - 3.2 * formatNumber(step).length), y: height - 6 },
        formatNumber(step),
      ),
    ),
    chart.lines.map(
      (line) => line.baseline !== null && renderRule("baseline", line.baseline, line.colorStyle),
    ),
    chart.lines.map((line) => renderLine(line, x, y)),
  );
  return attachPointerHandlers(svgElement, chart, { x, pixelToStep, top, bottom });
}

function renderLine({ steps, values, low, high, trend, colorStyle }, x, y) {
  const formatPoints = (yValues) =>
    yValues.map((value, index) => `${x(steps[index]).toFixed(1)},${y(value).toFixed(1)}`);
  const hasDots = steps.length <= MAX_DOTS;
  return svg(
    "g.line",
    colorStyle,
    low &&
      svg("polygon.band", {
        points: [...formatPoints(high), ...formatPoints(low).reverse()].join(" "),
      }),
    low &&
      steps.length <= MAX_WHISKERS &&
      steps.map((step, index) =>
        svg("line.whisker", { x1: x(step), x2: x(step), y1: y(low[index]), y2: y(high[index]) }),
      ),
    trend && !low && svg("polyline.raw", { points: formatPoints(values).join(" ") }),
    svg("polyline", { points: formatPoints(trend ?? values).join(" ") }),
    hasDots &&
      steps.map((step, index) => svg("circle", { cx: x(step), cy: y(values[index]), r: 2.5 })),
  );
}

/** Add the tooltip, click and drag handlers to `svgElement`, and return it. */
function attachPointerHandlers(svgElement, chart, { x, pixelToStep, top, bottom }) {
  const marker = svg("rect.marker", { y: top, height: bottom - top, width: 0 });
  const steps = chart.lines.flatMap((line) => line.steps);
  let dragStart = null;
  const getPixel = (event) => event.clientX - svgElement.getBoundingClientRect().left;
  const findNearestStep = (pixel) =>
    steps.reduce(
      (a, b) => (Math.abs(a - pixelToStep(pixel)) <= Math.abs(b - pixelToStep(pixel)) ? a : b),
    );
  const isDrag = (event) =>
    dragStart !== null && Math.abs(getPixel(event) - dragStart) > DRAG_PIXELS;
  const onMove = (event) => {
    const step = findNearestStep(getPixel(event));
    const [from, to] = isDrag(event)
      ? [dragStart, getPixel(event)]
      : [x(step) - 0.5, x(step) + 0.5];
    marker.setAttribute("x", Math.min(from, to));
    marker.setAttribute("width", Math.abs(to - from));
    showTooltip(renderTooltip(chart, step), event.clientX, event.clientY);
  };
  const onRelease = (event) => {
    if (dragStart === null) return;
    const [first, last] = [
      findNearestStep(dragStart),
      findNearestStep(getPixel(event)),
    ].sort((a, b) => a - b);
    if (isDrag(event)) updateParams({ first, last });
    else if (getRoute().page !== "compare" && chart.key) {
      location.hash = buildLink("replays", {
        first,
        last: first,
        split: chart.evaluation ? "eval" : "train",
      });
    }
    dragStart = null;
  };
  svgElement.addEventListener("pointermove", onMove);
  svgElement.addEventListener("pointerup", onRelease);
  svgElement.addEventListener("pointerdown", (event) => {
    dragStart =
      event.pointerType === "mouse" && event.button === 0 && chart.key ? getPixel(event) : null;
    onMove(event);
  });
  svgElement.addEventListener("pointerleave", (event) => {
    if (event.pointerType !== "mouse") return;
    dragStart = null;
    marker.setAttribute("width", 0);
    hideTooltip();
  });
  svgElement.append(marker);
  return svgElement;
}

function renderTooltip({ lines, formatValue }, step) {
  const renderValue = ({ label, steps, values, low, high, notes, colorStyle }) => {
    const index = steps.indexOf(step);
    if (index < 0) return null;
    const interval =
      low &&
      low[index] !== high[index] &&
      h("small", `${formatValue(low[index])} to ${formatValue(high[index])}`);
    const value = h("b", formatValue(values[index]));
    return h("li", colorStyle, h("span", label), value, interval, renderNote(notes?.[index]));
  };
  return [h("strong", `Step ${formatCount(step)}`), h("ul.legend", lines.map(renderValue))];
}
