// Classifies in the browser, with model.onnx and onnxruntime-web from this page's own folder.
import { modelInput } from "./pixels.js";

export const where = "The photo stays on this device.";

const TOP = 5;
const MANIFEST_KEY = "keras_convnets.json";
const METADATA_PROPS = 14; // the field's number in ONNX's ModelProto

/** Yields [number, bytes] for each length-delimited field of a protocol buffer. */
function* fields(bytes) {
  let at = 0;
  function varint() {
    for (let value = 0, unit = 1; ; unit *= 128) {
      value += (bytes[at] & 127) * unit;
      if (!(bytes[at++] & 128)) return value;
    }
  }
  while (at < bytes.length) {
    const [tag, value] = [varint(), varint()]; // these messages hold no fixed-width field
    if (tag % 8 === 2) yield [tag >> 3, bytes.subarray(at, (at += value))];
  }
}

/** onnxruntime-web gives no access to a model's metadata, so it is read from the file. */
function manifestOf(model) {
  for (const [number, entry] of fields(model)) {
    if (number !== METADATA_PROPS) continue;
    const [key, value] = Array.from(fields(entry), ([, text]) => new TextDecoder().decode(text));
    if (key === MANIFEST_KEY) return JSON.parse(value);
  }
  throw new Error("model.onnx was not exported by keras_convnets.");
}

async function load() {
  const response = await fetch("model.onnx");
  if (!response.ok) throw new Error("There is no model.onnx beside this page.");
  const model = new Uint8Array(await response.arrayBuffer());
  const manifest = manifestOf(model);
  if (manifest.protocol !== (manifest.image.protocol ?? "center") || manifest.scales) {
    throw new Error("This page takes an export without --protocol or --scales.");
  }
  const ort = await import("./ort.wasm.bundle.min.mjs").catch(() => {
    throw new Error("onnxruntime-web's files are not beside this page.");
  });
  return { ort, manifest, session: await ort.InferenceSession.create(model) };
}

const loaded = load();
let running = loaded.catch(() => {}); // a session takes one run at a time

export function classify(file) {
  const result = running.then(() => run(file));
  running = result.catch(() => {});
  return result;
}

async function run(file) {
  const { ort, manifest, session } = await loaded;
  const pixels = await modelInput(file, manifest.image);
  const image = new ort.Tensor("float32", pixels, [1, ...manifest.image.crop, 3]);
  const { probabilities, decision, novelty } = await session.run({ image });
  const guesses = Array.from(probabilities.data, (probability, index) => ({ probability, index }));
  guesses.sort((a, b) => b.probability - a.probability);
  const answered = guesses
    .filter(({ index }, rank) => (decision ? decision.data[index] > 0 : rank === 0))
    .map(({ index }) => manifest.classes[index]);
  let answer = answered[0] ?? null;
  if (manifest.meaning?.kind === "several labels") answer = novelty?.data[0] > 1 ? null : answered;
  const top = guesses.slice(0, TOP).map(({ probability, index }) => ({
    class: manifest.classes[index],
    label: manifest.labels[index],
    probability,
  }));
  return { answer, top };
}
