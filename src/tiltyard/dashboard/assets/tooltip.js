// The page's single tooltip, for help texts and for the chart values under the pointer.

import { h } from "./dom.js";

const tooltip = document.getElementById("tip");
const OFFSET = 14;

export function showTooltip(content, x, y) {
  tooltip.replaceChildren(h("div", content));
  tooltip.hidden = false;
  const { width, height } = tooltip.getBoundingClientRect();
  const left =
    x + OFFSET + width > document.documentElement.clientWidth ? x - OFFSET - width : x + OFFSET;
  const top = y + OFFSET + height > innerHeight ? y - OFFSET - height : y + OFFSET;
  tooltip.style.translate = `${Math.max(4, left)}px ${Math.max(4, top)}px`;
}

export function hideTooltip() {
  tooltip.hidden = true;
}

function showHelp({ target }) {
  const source = target.closest?.("[data-help]");
  if (!source) return hideTooltip();
  const { left, bottom } = source.getBoundingClientRect();
  showTooltip(source.dataset.help, left - OFFSET, bottom - OFFSET / 2);
}

addEventListener("pointerover", showHelp);
addEventListener("focusin", showHelp);
addEventListener("keydown", (event) => event.key === "Escape" && hideTooltip());
addEventListener("wheel", hideTooltip, { passive: true });
addEventListener("touchmove", hideTooltip, { passive: true });
