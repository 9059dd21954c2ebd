const all = (selector, root = document) => [...root.querySelectorAll(selector)];
const viewer = document.querySelector(".viewer");
let enlarged;

// Each picture is stored once, in the first tile that shows it.
const sources = new Map(all(".tile img[src]").map((image) => [image.dataset.picture, image.src]));
function loadPictures(root) {
  for (const image of all("img[data-picture]:not([src])", root)) {
    if (!image.closest("[hidden]")) image.src = sources.get(image.dataset.picture);
  }
}
loadPictures(document);

function enlarge(tile) {
  if (!tile) return;
  enlarged = tile;
  const source = sources.get(tile.querySelector("img").dataset.picture);
  Object.assign(viewer.querySelector("img"), { src: source ?? "data:,", hidden: !source });
  const lines = all("figcaption > :not(.quiet)", tile).map((line) => line.textContent);
  viewer.querySelector("p").textContent = [lines.join("; "), tile.title].join("\n");
  viewer.querySelector("[data-step='-1']").disabled = !tile.previousElementSibling;
  viewer.querySelector("[data-step='1']").disabled = !tile.nextElementSibling;
  if (!viewer.open) viewer.showModal();
}

function step(by) {
  enlarge(by > 0 ? enlarged.nextElementSibling : enlarged.previousElementSibling);
}

function showMore(button) {
  const gallery = button.closest(".gallery");
  for (const tile of all(".tile", gallery)) tile.hidden = false;
  gallery.querySelector(".shown").textContent = all(".tile", gallery).length;
  loadPictures(gallery);
  button.remove();
}

function openCell(cell) {
  for (const other of all("td[aria-controls]")) {
    other.ariaExpanded = other === cell;
    document.getElementById(other.getAttribute("aria-controls")).hidden = other !== cell;
  }
  const gallery = document.getElementById(cell.getAttribute("aria-controls"));
  loadPictures(gallery);
  gallery.scrollIntoView({ block: "nearest" });
}

async function saveCsv({ dataset }) {
  const packed = new Blob([Uint8Array.from(atob(dataset.csv), (x) => x.charCodeAt(0))]);
  const stream = packed.stream().pipeThrough(new DecompressionStream("gzip"));
  const file = await new Response(stream, { headers: { "Content-Type": "text/csv" } }).blob();
  const link = { href: URL.createObjectURL(file), download: dataset.name };
  Object.assign(document.createElement("a"), link).click();
}

const actions = {
  ".tile > button": (button) => enlarge(button.parentElement),
  "[data-step]": (button) => step(button.dataset.step),
  ".more": showMore,
  "td[aria-controls]": openCell,
  "[data-csv]": saveCsv,
  ".viewer": () => viewer.close(),
};

document.addEventListener("click", ({ target }) => {
  const selector = Object.keys(actions).find((key) => target.closest(key));
  // The caption's file name is there to be selected and copied.
  if (selector && !target.matches(".viewer p")) actions[selector](target.closest(selector));
});

document.addEventListener("keydown", (event) => {
  const by = { ArrowLeft: -1, ArrowRight: 1 }[event.key];
  if (viewer.open && by) step(by);
  if (event.target.matches("td[aria-controls]") && ["Enter", " "].includes(event.key)) {
    event.preventDefault();
    openCell(event.target);
  }
});
