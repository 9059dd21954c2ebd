// The labelling loop. A label is shown as saved only once the server has written it.

import * as view from "./view.js";

const { find, NONE_OF_THESE } = view;
const POLL_MS = 1000;

let screen = { tiles: [], cursor: 0, review: false };
let queue = Promise.resolve();
const counts = new Map(); // by class, in the order of first sight, so that no class's key changes
const skipped = new Set();
const undoable = [];

async function call(path, body) {
  const response = await fetch(path, body && { method: "POST", body: JSON.stringify(body) }).catch(() => {
    throw Error("The server does not answer. Every label with a tick is saved. Start it again, and go on here.");
  });
  const answer = await response.json();
  if (!response.ok) throw Error(answer.error);
  return answer;
}

// Keys may come faster than the server answers, and must act in their order.
function inTurn(action) {
  const own = queue = queue.then(() => {
    find("main").ariaBusy = null;
    return action();
  }).catch(error => view.showMessage(error.message)).finally(() => {
    if (own === queue) find("main").ariaBusy = false;
  });
  return own;
}

function setCounts(classes) {
  const present = new Map(classes);
  for (const name of new Set([...counts.keys(), ...present.keys()])) counts.set(name, present.get(name) ?? 0);
  view.showClasses(counts, screen.progress.total, name => inTurn(() => labelCurrent(name)));
}

function show(next) {
  screen = next;
  view.showScreen(screen, place => inTurn(() => place === screen.cursor ? enlarge() : moveTo(place)));
}

async function nextScreen(review = screen.review) {
  find("main").ariaBusy = true;
  const next = await call("screen", { review, skipped: [...skipped] });
  const tiles = next.tiles.map(tile => ({ ...tile, group: tile.label ?? tile.guess, saved: false }));
  const groups = [...new Set(tiles.map(tile => tile.group))];
  tiles.sort((a, b) => groups.indexOf(a.group) - groups.indexOf(b.group) || b.probability - a.probability);
  show({ ...next, tiles, review, cursor: 0 });
  setCounts(next.classes);
  view.showProgress(next.progress);
}

function moveTo(place) {
  screen.cursor = Math.max(0, Math.min(place, screen.tiles.length - 1));
  view.showTiles(screen);
}

function enlarge() {
  const viewer = find("#viewer");
  viewer.open ? viewer.close() : viewer.showModal();
  view.showTiles(screen);
}

// `wanted` holds [tile, label] pairs. The server keeps a label that another tab gave meanwhile.
async function save(wanted) {
  const answer = await call("labels", { changes: wanted.map(([tile, label]) => [tile.id, tile.label, label]) });
  wanted.forEach(([tile], place) => tile.label = answer.labels[place]);
  setCounts(answer.classes);
  view.showMessage(answer.refused.length && "Some of these were labelled elsewhere meanwhile. Those labels are kept, and shown here.");
  return answer.refused;
}

async function label(wanted) {
  const before = wanted.map(([tile]) => [tile, tile.label, tile.saved]);
  const refused = await save(wanted);
  undoable.push({ screen, cursor: screen.cursor, before: before.filter((_, place) => !refused.includes(place)) });
  for (const [tile] of wanted) tile.saved = tile.label !== null;
  const open = [...screen.tiles.keys()].filter(place => !screen.tiles[place].saved);
  if (!open.length && !refused.length) return nextScreen();
  moveTo(open.find(place => place > screen.cursor) ?? open[0] ?? screen.cursor);
}

function labelCurrent(name) {
  const tile = screen.tiles[screen.cursor];
  if (tile && name != null) return label([[tile, name]]);
}

function confirmGroup() {
  if (screen.tiles.every(tile => tile.saved)) return nextScreen();
  const { group } = screen.tiles[screen.cursor];
  const open = screen.tiles.filter(tile => tile.group === group && !tile.saved);
  if (!open.length) return moveTo(screen.tiles.findIndex(tile => !tile.saved));
  if (group !== null) return label(open.map(tile => [tile, group]));
}

async function undo() {
  const last = undoable.at(-1);
  if (!last) return;
  await save(last.before.map(([tile, label]) => [tile, label]));
  undoable.pop();
  for (const [tile, , saved] of last.before) tile.saved = saved;
  for (const id of last.skipped ?? []) skipped.delete(id);
  show(Object.assign(last.screen, { cursor: last.cursor }));
}

function skip() {
  const ids = screen.tiles.filter(tile => !tile.saved).map(tile => tile.id);
  undoable.push({ screen, cursor: screen.cursor, before: [], skipped: ids });
  for (const id of ids) skipped.add(id);
  return nextScreen();
}

const ACTIONS = {
  Enter: confirmGroup,
  x: () => labelCurrent(NONE_OF_THESE),
  g: () => labelCurrent(screen.tiles[screen.cursor]?.guess),
  " ": enlarge,
  z: undo,
  s: skip,
  r: () => nextScreen(!screen.review),
  ArrowLeft: () => moveTo(screen.cursor - 1),
  ArrowRight: () => moveTo(screen.cursor + 1),
  ArrowUp: () => moveTo(view.neighbour(screen.cursor, -1)),
  ArrowDown: () => moveTo(view.neighbour(screen.cursor, 1)),
};

// Returns whether the key means anything.
function press(key) {
  const numbered = () => labelCurrent([...counts.keys()].filter(name => name !== NONE_OF_THESE)[key - 1]);
  const action = /^[1-9]$/.test(key) ? numbered : ACTIONS[key];
  if (key === "n") find("#naming").showModal(); // at once, or the first letters would be commands
  else if (action) inTurn(action);
  return key === "n" || Boolean(action);
}

addEventListener("keydown", event => {
  const key = event.key.length === 1 ? event.key.toLowerCase() : event.key;
  const isBrowsers = event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z");
  // A button that was reached with Tab keeps its own keys.
  const isButtons = event.target.matches?.("header button") && ["Enter", " "].includes(key);
  if (find("#naming").open || isBrowsers || isButtons) return;
  // A key that is held down must not confirm screens that nobody has seen.
  if ((event.repeat && !key.startsWith("Arrow")) || press(key)) event.preventDefault();
});
addEventListener("mousedown", event => event.target.closest?.("button") && event.preventDefault());
for (const button of document.querySelectorAll("[data-key]")) button.onclick = () => press(button.dataset.key);
find("#viewer").onclick = () => find("#viewer").close();
find("#naming form").onsubmit = () => {
  const input = find("#naming input"), name = input.value;
  input.value = "";
  inTurn(() => labelCurrent(name));
};

// A folder that is all labelled opens with its review.
async function firstScreen() {
  await nextScreen();
  const labelled = [...counts.values()].reduce((sum, count) => sum + count, 0);
  if (!screen.review && labelled >= screen.progress.total && screen.suspects) await nextScreen(true);
}

await inTurn(firstScreen);
for (let progress = screen.progress; progress?.done < progress?.total && !progress.error;) {
  await new Promise(resolve => setTimeout(resolve, POLL_MS));
  progress = await call("progress").catch(() => progress);
  view.showProgress(progress);
  const hasNews = progress.ready > screen.progress.ready || progress.done === progress.total;
  if (hasNews) await inTurn(() => screen.tiles.length || firstScreen());
}
