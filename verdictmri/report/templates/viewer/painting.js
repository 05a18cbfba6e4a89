// One slice of a map or a picture, as a canvas with a pixel for each of its own voxels.
const RAMP = [[50, 10, 90], [55, 85, 145], [35, 145, 140], [100, 200, 95], [250, 230, 40]];
const NOT_FITTED = [255, 0, 255], UNEXPLAINED = [255, 60, 30];
const MOST_PIXELS = 640; // along a picture's slice

const COLOURS = Array.from({ length: 256 }, (_, level) => {
  const place = (level / 255) * (RAMP.length - 1), below = Math.min(Math.floor(place), RAMP.length - 2);
  return RAMP[below].map((value, k) => Math.round(value + (RAMP[below + 1][k] - value) * (place - below)));
});
const GREYS = COLOURS.map((_, level) => [level, level, level]);
const clamped = (value, low, high) => Math.min(high, Math.max(low, value));

function asCanvas(source, image) {
  source.canvas ??= document.createElement("canvas");
  if (source.canvas.width !== image.width || source.canvas.height !== image.height) {
    Object.assign(source.canvas, { width: image.width, height: image.height });
  }
  source.canvas.getContext("2d").putImageData(image, 0, 0);
  return source.canvas;
}

// Transparent outside the mask, and more and more so where the parameter's compartment is nearly absent.
function paintedMap(panel, slice, voxels, marksUnexplained) {
  const image = new ImageData(slice.width, slice.height), pixels = image.data, [low, high] = panel.window;
  const isAxis = panel.name === "axis", values = maps[isAxis ? "_axis0" : panel.name], fraction = maps[panel.fades];
  const colours = panel.grey ? GREYS : COLOURS;
  for (let n = 0; n < voxels.length; n++) {
    const row = rowOf[voxels[n]], value = values[row];
    if (row < 0) continue;
    let colour = NOT_FITTED, cover = 1;
    if (marksUnexplained && maps.unexplained[row]) colour = UNEXPLAINED;
    else if (!Number.isNaN(value)) {
      colour = isAxis ? [0, 1, 2].map((k) => 255 * maps[`_axis${k}`][row]) : colours[Math.round(255 * clamped((value - low) / (high - low), 0, 1))];
      if (fraction) cover = clamped(fraction[row] / panel.faint - 0.5, 0, 1);
    }
    for (let k = 0; k < 3; k++) pixels[4 * n + k] = cover * colour[k] + (1 - cover) * 70;
    pixels[4 * n + 3] = 255;
  }
  return asCanvas(panel, image);
}

// A picture on another grid is interpolated in the plane of the maps, as finely as its own voxels are.
function paintedPicture(picture, slice) {
  const { greys, fromMaps, step, window: [low, high] } = picture, [nx, ny, nz] = picture.shape;
  const fineness = [slice.x, slice.y].map((axis) => Math.max(1, Math.hypot(...fromMaps.slice(0, 3).map((row) => row[axis])) - 1e-3));
  const width = Math.min(Math.ceil(slice.width * fineness[0]), MOST_PIXELS), height = Math.min(Math.ceil(slice.height * fineness[1]), MOST_PIXELS);
  const position = (column, row) => {
    const index = slice.index(((column + 0.5) * slice.width) / width - 0.5, ((row + 0.5) * slice.height) / height - 0.5);
    return fromMaps.slice(0, 3).map((m) => m[3] + m[0] * index[0] + m[1] * index[1] + m[2] * index[2]);
  };
  const image = new ImageData(width, height), pixels = new Uint32Array(image.data.buffer), start = position(0, 0);
  const [dx, dy, dz] = position(1, 0).map((value, k) => value - start[k]);
  const gain = (255 * step) / (high - low), black = (255 * low) / (high - low), plane = nx * ny;
  for (let row = 0; row < height; row++) {
    let [x, y, z] = position(0, row);
    for (let n = row * width; n < (row + 1) * width; n++, x += dx, y += dy, z += dz) {
      if (x < -0.5 || y < -0.5 || z < -0.5 || x > nx - 0.5 || y > ny - 0.5 || z > nz - 0.5) continue;
      const i = x | 0, j = y | 0, k = z | 0, u = x > 0 ? x - i : 0, v = y > 0 ? y - j : 0, w = z > 0 ? z - k : 0;
      const a = i + j * nx + k * plane, right = i < nx - 1 ? 1 : 0, down = j < ny - 1 ? nx : 0, b = a + (k < nz - 1 ? plane : 0);
      const near = (1 - v) * (greys[a] + u * (greys[a + right] - greys[a])) + v * (greys[a + down] + u * (greys[a + down + right] - greys[a + down]));
      const far = (1 - v) * (greys[b] + u * (greys[b + right] - greys[b])) + v * (greys[b + down] + u * (greys[b + down + right] - greys[b + down]));
      const grey = (near + w * (far - near)) * gain - black;
      pixels[n] = 0xff000000 | ((grey < 0 ? 0 : grey > 255 ? 255 : grey | 0) * 0x010101);
    }
  }
  return asCanvas(picture, image);
}

// The edges between marked and other voxels, in units of voxels from the slice's top left corner.
function outline(marked, slice, voxels) {
  const path = new Path2D(), { width, height } = slice;
  const isMarked = (column, row) => column >= 0 && row >= 0 && column < width && row < height && marked[voxels[column + row * width]];
  for (let n = 0; n < voxels.length; n++) {
    if (!marked[voxels[n]]) continue;
    const column = n % width, row = Math.floor(n / width);
    for (const side of [0, 1]) {
      if (!isMarked(column - 1 + 2 * side, row)) path.moveTo(column + side, row), path.lineTo(column + side, row + 1);
      if (!isMarked(column, row - 1 + 2 * side)) path.moveTo(column, row + side), path.lineTo(column + 1, row + side);
    }
  }
  return path;
}
