// The scan's volumes, as report/packing.py packed them. Voxels are numbered as in the NIfTI files: the first index fastest.
const byId = (id) => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const { shape, size, affine, panels } = data;
const strides = [1, shape[0], shape[0] * shape[1]], voxelCount = strides[2] * shape[2];
const placeOf = (index) => index[0] + index[1] * strides[1] + index[2] * strides[2];
const panelNamed = (name) => panels.find((panel) => panel.name === name);

function bytesOf(text) {
  const characters = atob(text), bytes = new Uint8Array(characters.length);
  for (let n = 0; n < bytes.length; n++) bytes[n] = characters.charCodeAt(n);
  return bytes;
}

async function unpacked(text) {
  const stream = new Blob([bytesOf(text)]).stream().pipeThrough(new DecompressionStream("deflate"));
  return new Uint8Array(await new Response(stream).arrayBuffer());
}

// A map holds only the voxels of the mask. `rowOf` has each voxel's place among those, or -1.
const rowOf = new Int32Array(voxelCount).fill(-1), maps = {};
let maskCount = 0;
(await unpacked(data.mask)).forEach((isInside, voxel) => isInside && (rowOf[voxel] = maskCount++));
for (const [name, { codes, offset, step }] of Object.entries(data.layers)) {
  const bytes = await unpacked(codes), count = bytes.length / 2, values = (maps[name] = new Float32Array(count));
  for (let n = 0; n < count; n++) {
    const code = bytes[n] + 256 * bytes[count + n];
    values[n] = code ? (code + offset) * step : NaN;
  }
}
for (const picture of Object.values(data.pictures)) {
  const greys = (picture.greys = await unpacked(picture.codes));
  for (let n = 1; n < greys.length; n++) greys[n] += greys[n - 1];
}
for (const region of data.regions) region.voxels = await unpacked(region.mask);

function formatted(value, step) {
  const text = value.toFixed(Math.max(0, -Math.round(Math.log10(step))));
  return value >= 49000 * step ? `≥ ${text}` : text; // near the top of what a code can hold
}

function scannerPosition(index) {
  return affine.slice(0, 3).map((row) => row[3] + row[0] * index[0] + row[1] * index[1] + row[2] * index[2]);
}

// By the anatomical axis that is sliced: the anatomical axes across and down the screen, and the letters left, right and top.
const PLANES = [{ x: 1, y: 2, marks: "APS" }, { x: 0, y: 2, marks: "RLS" }, { x: 0, y: 1, marks: "RLA" }];

// A slice as a radiologist sees it: the patient's right, front or head comes first along both axes of the screen.
class Slice {
  constructor(plane, cursor) {
    const { x, y, marks } = PLANES[plane];
    [this.across, this.x, this.y] = [plane, x, y].map((axis) => data.axes[axis]);
    this.reversed = [x, y].map((axis) => data.signs[axis] > 0);
    Object.assign(this, { marks, level: cursor[this.across], width: shape[this.x], height: shape[this.y] });
  }

  // Columns and rows count from the centre of the top left voxel, and need not be whole.
  index(column, row) {
    const index = [];
    index[this.across] = this.level;
    index[this.x] = this.reversed[0] ? this.width - 1 - column : column;
    index[this.y] = this.reversed[1] ? this.height - 1 - row : row;
    return index;
  }

  columnAndRow(index) {
    const mirrored = this.index(index[this.x], index[this.y]);
    return [mirrored[this.x], mirrored[this.y]];
  }

  voxels() {
    const first = placeOf(this.index(0, 0)), right = placeOf(this.index(1, 0)) - first, down = placeOf(this.index(0, 1)) - first;
    const voxels = new Int32Array(this.width * this.height);
    for (let n = 0; n < voxels.length; n++) voxels[n] = first + (n % this.width) * right + Math.floor(n / this.width) * down;
    return voxels;
  }
}
