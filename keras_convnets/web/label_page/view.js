// Draws the page from its state. Names only ever go into `textContent` and attributes.

export const NONE_OF_THESE = "_none_of_these";
export const find = selector => document.querySelector(selector);

const SETTLED_BELOW = 0.02; // the share of guesses that the latest labels changed

const copyOf = template => find(template).content.firstElementChild.cloneNode(true);
const shown = name => name === NONE_OF_THESE ? "none of these" : name;
const percent = share => `${Math.round(100 * share)}%`;
const number = count => count.toLocaleString("en");

export function showMessage(text) {
  Object.assign(find("#message"), { textContent: text ?? "", hidden: !text });
}

export function showProgress({ done, total, error }) {
  find("#progress").textContent = done < total ? `Reading the images: ${number(done)} of ${number(total)}` : "";
  if (error) showMessage(`Reading the images has stopped. ${error}`);
}

export function showClasses(counts, total, onChoice) {
  const names = [...counts.keys()].filter(name => name !== NONE_OF_THESE);
  find("#classes").replaceChildren(...[...counts].map(([name, count]) => {
    const button = copyOf("#class"), key = names.indexOf(name) + 1;
    const texts = [key > 0 && key < 10 ? key : "", shown(name), number(count)];
    texts.forEach((text, place) => button.children[place].textContent = text);
    button.onclick = () => onChoice(name);
    return button;
  }));
  find("#names").replaceChildren(...names.map(name => new Option(name)));
  const labelled = [...counts.values()].reduce((sum, count) => sum + count, 0);
  find("#count").textContent = `${number(labelled)} of ${number(total)} labelled`;
}

function showFigures({ folder, table, accuracy, changed, suspects, review }) {
  document.title = `Label ${folder}`;
  find("#folder").textContent = folder;
  find("#table").textContent = table;
  find("#accuracy").textContent = accuracy == null
    ? "There are too few labels yet to estimate the accuracy."
    : `By a cautious estimate, ${percent(accuracy)} of the guesses are right.`;
  const verdict = changed < SETTLED_BELOW ? "More labels hardly help" : "More labels still help";
  find("#help").textContent = changed == null
    ? "" : `${verdict}: the last quarter of them changed ${percent(changed)} of the guesses.`;
  find("#mode").hidden = !review && !suspects;
  find("#mode span").textContent = review ? "Label new images" : `Review ${number(suspects ?? 0)} doubtful labels`;
}

function heading(name, review) {
  if (name === null) return "No guess yet. Press N to name an image's class";
  return review ? `Labelled ${shown(name)}` : `Probably ${shown(name)}`;
}

function emptyText({ review, progress }) {
  if (progress.done < progress.total) return progress.error ? "" : "Waiting for more images to be read…";
  return review ? "No doubtful label is left." : "Every image is labelled or skipped.";
}

export function showScreen(screen, onClick) {
  showFigures(screen);
  const sections = new Map();
  screen.tiles.forEach((tile, place) => {
    if (!sections.has(tile.group)) sections.set(tile.group, copyOf("#group"));
    const section = sections.get(tile.group), figure = copyOf("#tile");
    section.querySelector("h2").textContent = heading(tile.group, screen.review);
    Object.assign(figure.querySelector("img"), { src: `images/${tile.id}/small`, alt: tile.name });
    Object.assign(figure.querySelector(".quiet"), { textContent: tile.name, title: tile.name });
    figure.querySelector("button").onclick = () => onClick(place);
    section.querySelector(".grid").append(figure);
  });
  const empty = Object.assign(document.createElement("p"), { textContent: emptyText(screen) });
  find("main").replaceChildren(...(sections.size ? sections.values() : [empty]));
  showTiles(screen);
}

export function showTiles({ tiles, cursor, review }) {
  document.querySelectorAll("main .tile").forEach((figure, place) => {
    const { label, guess, probability, saved } = tiles[place];
    const guessed = guess === null ? "" : `${shown(guess)}? ${percent(probability)}`;
    figure.classList.toggle("saved", saved);
    figure.ariaCurrent = place === cursor;
    figure.querySelector("b").textContent = label === null ? guessed : shown(label);
    figure.querySelector(".remark").textContent = review ? guessed : "";
    if (place !== cursor) return;
    figure.scrollIntoView({ block: "nearest" });
    find("#viewer p").textContent = figure.querySelector("figcaption").innerText;
    if (find("#viewer").open) find("#viewer img").src = `images/${tiles[place].id}/large`;
  });
  if (!tiles.length) find("#viewer").close();
}

// The place of the tile that lies nearest on the next line above (-1) or below (1).
export function neighbour(cursor, direction) {
  const boxes = [...document.querySelectorAll("main .tile")].map(x => x.getBoundingClientRect());
  const distances = boxes.map(box => {
    const down = direction * (box.top - boxes[cursor].top);
    return down > 1 ? 100 * down + Math.abs(box.left - boxes[cursor].left) : Infinity;
  });
  const least = Math.min(...distances);
  return least < Infinity ? distances.indexOf(least) : cursor;
}
