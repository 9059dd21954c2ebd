// From an image file to a model's input, by the rules of data/images/geometry.py.
// An image is {size: [height, width], data}, with RGB bytes row by row.

const OVERSAMPLING = 2;
const WEIGHT_UNIT = 2 ** 22; // Pillow's weights are whole multiples of one over this
const STRIP_ROWS = 256; // a phone's browser has no canvas as large as its photos
const FULL_16_BIT = 65535;

/** The (height, width, 3) floats that `predict` would give a model with this image spec. */
export async function modelInput(file, { crop, resize, protocol, white_level: whiteLevel }) {
  const header = new Uint8Array(await file.slice(0, 25).arrayBuffer());
  if (header[0] === 0x89 && header[24] === 16 && whiteLevel !== FULL_16_BIT) {
    throw new Error("A browser cannot read a 16-bit PNG at this model's white level.");
  }
  const scale = protocol === "whole" ? Math.min(...crop) : resize;
  const box = crop.map((side) => Math.floor((side * scale) / Math.min(...crop)));
  const isJpeg = header[0] === 0xff && header[1] === 0xd8;
  const image = await decode(file, isJpeg ? OVERSAMPLING * Math.max(...box) : Infinity);
  const cover = (axis) => Math.floor((image.size[axis] * box[1 - axis]) / image.size[1 - axis]);
  const size = protocol === "whole" ? crop : box.map((side, axis) => Math.max(side, cover(axis)));
  const corner = size.map((side, axis) => halfToEven(side - crop[axis]));
  return Float32Array.from(cut(image, size, corner, crop).data);
}

const halfToEven = (slack) => (slack + ((slack >> 1) & 1)) >> 1;

/** Upright, over white. Means of 2, 4 or 8 pixels each way stand for JPEG's reduced decoding. */
async function decode(file, minSide) {
  const options = { colorSpaceConversion: "none" }; // Pillow ignores colour profiles too
  const bitmap = await createImageBitmap(file, options).catch(() => {
    throw new Error("This browser cannot read the file as an image.");
  });
  const { height, width } = bitmap;
  const step = [8, 4, 2].find((ratio) => Math.min(height, width) >= ratio * minSide) ?? 1;
  const size = [Math.ceil(height / step), Math.ceil(width / step)];
  const data = new Uint8ClampedArray(size[0] * size[1] * 3);
  const context = new OffscreenCanvas(width, STRIP_ROWS).getContext("2d", { willReadFrequently: true });
  context.fillStyle = "white";
  for (let top = 0, out = 0; top < height; top += STRIP_ROWS) {
    context.fillRect(0, 0, width, STRIP_ROWS);
    context.drawImage(bitmap, 0, -top);
    const rows = Math.min(STRIP_ROWS, height - top);
    const rgba = context.getImageData(0, 0, width, rows).data;
    for (let y = 0; y < rows; y += step) {
      for (let x = 0; x < width; x += step) {
        const [down, across] = [Math.min(step, rows - y), Math.min(step, width - x)];
        for (let channel = 0; channel < 3; channel++) {
          let sum = 0;
          for (let i = y; i < y + down; i++) {
            for (let j = x; j < x + across; j++) sum += rgba[(i * width + j) * 4 + channel];
          }
          data[out++] = sum / (down * across);
        }
      }
    }
  }
  bitmap.close();
  return { size, data };
}

/** A window of the image as if resized to `size` by Pillow 13's bilinear filter. */
function cut(image, size, corner, window) {
  // Each pass rounds, so their order matters.
  const [fewerRows, fewerColumns] = size.map((side, axis) => image.size[axis] - side);
  const axes = fewerRows > Math.max(0, 2 * fewerColumns) ? [0, 1] : [1, 0];
  return axes.reduce((x, axis) => resizeAlong(x, axis, size[axis], corner[axis], window[axis]), image);
}

function resizeAlong({ size, data }, axis, side, start, count) {
  const old = size[axis];
  const [lines, stride] = axis ? [size[0], 3] : [1, size[1] * 3];
  const result = new Uint8ClampedArray(lines * count * stride);
  const scale = old / side;
  const reach = Math.max(scale, 1);
  for (let place = 0; place < count; place++) {
    const centre = (start + place + 0.5) * scale;
    const first = Math.max(Math.floor(centre - reach + 0.5), 0);
    const length = Math.min(Math.floor(centre + reach + 0.5), old) - first;
    const tent = Array.from({ length }, (_, tap) =>
      Math.max(1 - Math.abs(first + tap - centre + 0.5) / reach, 0),
    );
    const total = tent.reduce((a, b) => a + b);
    const weights = tent.map((weight) => Math.round((weight / total) * WEIGHT_UNIT));
    for (let line = 0; line < lines; line++) {
      for (let offset = 0; offset < stride; offset++) {
        const from = (line * old + first) * stride + offset;
        let sum = 0;
        for (let tap = 0; tap < length; tap++) sum += data[from + tap * stride] * weights[tap];
        result[(line * count + place) * stride + offset] = Math.round(sum / WEIGHT_UNIT);
      }
    }
  }
  return { size: axis ? [size[0], count] : [count, size[1]], data: result };
}
