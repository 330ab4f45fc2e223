// Compact formatting of numbers and times.

const useMinusSign = (text) => text.replace(/^-/, "−");
const compactFormat = new Intl.NumberFormat("en", {
  notation: "compact",
  maximumSignificantDigits: 3,
});

export function formatNumber(value, digits = 3) {
  if (value === null || value === undefined) return "–";
  const magnitude = Math.abs(value);
  if (magnitude >= 1e5) return useMinusSign(compactFormat.format(value));
  if (magnitude >= 100) return useMinusSign(Math.round(value).toLocaleString("en"));
  if (magnitude < 1e-15) return "0";
  const rounded = Number(value.toPrecision(digits));
  return useMinusSign(magnitude < 1e-3 ? rounded.toExponential() : String(rounded));
}

export const formatCount = (value) => value.toLocaleString("en");
export const formatSigned = (value) => (value >= 1e-15 ? "+" : "") + formatNumber(value);
export const formatPercent = (fraction) =>
  `${formatNumber(100 * fraction, Math.abs(fraction) < 0.01 ? 2 : 3)}%`;
export const pluralize = (count, noun) => `${formatCount(count)} ${noun}${count === 1 ? "" : "s"}`;
export const formatRange = ([first, last]) =>
  first === last ? formatCount(first) : `${formatCount(first)}–${formatCount(last)}`;

/** Return the CSS class for a positive or negative `value`. */
export const getSignClass = (value) => (value > 1e-12 ? "good" : value < -1e-12 ? "bad" : "");

export function formatDuration(seconds) {
  if (seconds < 60) return `${formatNumber(seconds, 2)} s`;
  const minutes = Math.round(seconds / 60);
  if (minutes < 60) return `${minutes} min`;
  if (minutes < 48 * 60) return `${Math.floor(minutes / 60)} h ${minutes % 60} min`;
  return `${formatNumber(minutes / 1440, 2)} days`;
}

export function formatDate(date) {
  return new Date(date).toLocaleString(undefined, { dateStyle: "medium", timeStyle: "short" });
}

export function formatPlayer({ player, version }) {
  return version === null || version === undefined ? player : `${player} v${version}`;
}
