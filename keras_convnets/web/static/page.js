// The page's controls. `classify` takes a file, and gives what `predict --json` prints.
import { classify, where } from "./on_device.js";

const CAMERA_PAUSE_MS = 250;
const $ = (id) => document.getElementById(id);
let newest = 0; // an earlier photo's answer may arrive after a later one's

function describe({ answer, top }) {
  const label = (name) => top.find((guess) => guess.class === name)?.label ?? name;
  if (answer === null) return ["Not sure", "This is unlike the images that the model learned from."];
  if (Array.isArray(answer)) return [answer.map(label).join(" + ") || "No label", ""];
  return [label(answer), answer === top[0].class ? "" : "Chosen by a threshold."];
}

// Class names are the user's own text, so they are only ever set as `textContent`.
function show(result) {
  const [answer, remark] = result.top ? describe(result) : ["", result.remark ?? ""];
  $("answer").textContent = answer;
  $("remark").textContent = remark;
  $("error").textContent = result.error ? `Error: ${result.error}` : "";
  const rows = (result.top ?? []).map(({ label, probability }) => {
    const row = $("guess").content.cloneNode(true);
    row.querySelector("bdi").textContent = label;
    row.querySelector("span").textContent = `${(100 * probability).toFixed(1)}%`;
    row.querySelector("meter").value = probability;
    return row;
  });
  $("top").replaceChildren(...rows);
}

async function ask(file) {
  const number = ++newest;
  const result = await classify(file).catch((error) => ({ error: error.message }));
  if (number === newest) show(result);
}

function choose(file) {
  if (!file) return;
  stopCamera();
  URL.revokeObjectURL($("photo").src);
  $("photo").src = URL.createObjectURL(file);
  $("hint").textContent = file.name; // it shows where the browser cannot draw the file
  show({ remark: "Working…" });
  ask(file);
}

function stopCamera() {
  $("video").srcObject?.getTracks().forEach((track) => track.stop());
  $("video").srcObject = null;
  $("video").hidden = true;
  $("camera").textContent = "Use the camera";
}

async function runCamera() {
  const video = $("video");
  const stream = await navigator.mediaDevices.getUserMedia({ video: { facingMode: "environment" } });
  stopCamera(); // a second click may have started one meanwhile
  video.srcObject = stream;
  video.hidden = false;
  $("camera").textContent = "Take the photo";
  await video.play();
  while (video.srcObject === stream) {
    const frame = await snapshot();
    if (video.srcObject === stream) await ask(frame);
    await new Promise((resume) => setTimeout(resume, CAMERA_PAUSE_MS));
  }
}

async function snapshot() {
  const canvas = new OffscreenCanvas($("video").videoWidth, $("video").videoHeight);
  canvas.getContext("2d").drawImage($("video"), 0, 0);
  return new File([await canvas.convertToBlob({ type: "image/jpeg", quality: 0.95 })], "camera");
}

$("where").textContent = where;
$("photo").onload = $("photo").onerror = (event) => ($("photo").hidden = event.type === "error");
$("choose").onclick = () => $("file").click();
$("camera").onclick = async () => {
  // Live video needs HTTPS or localhost. Elsewhere a phone opens its camera app.
  if (!navigator.mediaDevices) return $("capture").click();
  try {
    await ($("video").srcObject ? snapshot().then(choose) : runCamera());
  } catch (error) {
    stopCamera();
    show({ error: `The camera is not available (${error.message}).` });
  }
};
$("file").onchange = $("capture").onchange = ({ target }) => {
  choose(target.files[0]);
  target.value = ""; // so that the same file can be chosen again
};
document.onpaste = (event) => choose(event.clipboardData.files[0]);
document.ondragover = (event) => event.preventDefault();
document.ondrop = (event) => {
  event.preventDefault();
  choose(event.dataTransfer.files[0]);
};
