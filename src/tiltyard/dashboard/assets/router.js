// Routing and API requests. Every view has a URL of the form #/page?name=value.

/** An error message that the server returned instead of data. */
export class ApiError extends Error {}

let defaultRun = null;

/** Set the run that a URL without a `run` parameter refers to. */
export function setDefaultRun(name) {
  defaultRun = name;
}

export function getRoute() {
  const [, page, query] = location.hash.match(/^#?\/?([^?]*)\??(.*)$/s);
  const searchParams = new URLSearchParams(query);
  const lists = { runs: searchParams.getAll("runs"), keys: searchParams.getAll("keys") };
  return { page, params: { run: defaultRun, ...Object.fromEntries(searchParams), ...lists } };
}

function encodeParams(params) {
  const pairs = Object.entries(params).flatMap(([name, value]) =>
    [value].flat().map((item) => [name, item]),
  );
  return new URLSearchParams(pairs.filter(([, value]) => (value ?? "") !== ""));
}

/** Return the URL of `page` for the current run. */
export function buildLink(page, params = {}) {
  return `#/${page}?${encodeParams({ run: getRoute().params.run, ...params })}`;
}

/** Return the current URL, with `params` overriding its parameters. */
export function linkWithParams(params) {
  return buildLink(getRoute().page, { ...getRoute().params, ...params });
}

export function updateParams(params) {
  location.hash = linkWithParams(params);
}

export async function fetchData(route, params = {}) {
  const response = await fetch(`api/${route}?${encodeParams(params)}`);
  if (!response.ok) throw new ApiError(await response.text());
  const { data, problem } = await response.json();
  if (problem) throw new ApiError(problem);
  return data;
}
