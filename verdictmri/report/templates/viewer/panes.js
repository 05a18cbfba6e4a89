// What is shown. All panes share one plane, crosshair, zoom and centre, and `draw` brings everything up to date.
const REGION_COLOURS = ["#ffffff", "#ff9d5c", "#6fd3ff", "#ff8ad8", "#c5b3ff", "#ffd6a5"], DRAWN_COLOUR = "#ff4d4d";
const view = { plane: data.across, cursor: [], centre: [], zoom: 1, main: panels[0], stroke: [] };
const drawn = new Uint8Array(voxelCount);
const panes = [...document.querySelectorAll("figure[data-shows]")].map((figure) => ({
  figure,
  canvas: figure.querySelector("canvas"),
  isMain: figure.id === "main",
  get source() { return this.isMain ? view.main : data.pictures[figure.dataset.shows] ?? panelNamed(figure.dataset.shows); },
}));

// The lowest and highest index of some voxels, along each axis.
function boxAround(isMarked) {
  const box = shape.map((count) => [count, 0]);
  for (let voxel = 0; voxel < voxelCount; voxel++) {
    if (!isMarked(voxel)) continue;
    for (let axis = 0; axis < 3; axis++) {
      const index = Math.floor(voxel / strides[axis]) % shape[axis];
      box[axis][0] = Math.min(box[axis][0], index);
      box[axis][1] = Math.max(box[axis][1], index);
    }
  }
  return box;
}
const body = boxAround((voxel) => rowOf[voxel] >= 0);

function resetView() {
  Object.assign(view, { zoom: 1, centre: body.map(([low, high]) => (low + high) / 2) });
  for (const source of [...panels, ...Object.values(data.pictures)]) source.window = [...source.range];
}

// From a slice's voxels, counted from its top left corner, to a pane's CSS pixels.
function placement(pane, slice) {
  const { clientWidth: width, clientHeight: height } = pane.canvas;
  const [wide, high] = [slice.x, slice.y].map((axis) => (body[axis][1] - body[axis][0] + 3) * size[axis]);
  const scale = view.zoom * Math.min(width / wide, height / high), [column, row] = slice.columnAndRow(view.centre);
  const across = scale * size[slice.x], down = scale * size[slice.y];
  return new DOMMatrix([across, 0, 0, down, width / 2 - (column + 0.5) * across, height / 2 - (row + 0.5) * down]);
}

function drawPane(pane, slice, painted, outlines) {
  const { canvas, source } = pane, context = canvas.getContext("2d", { willReadFrequently: true }), matrix = placement(pane, slice);
  const [width, height] = [canvas.clientWidth, canvas.clientHeight].map((pixels) => Math.round(pixels * devicePixelRatio));
  if (canvas.width !== width || canvas.height !== height) Object.assign(canvas, { width, height });
  context.setTransform(devicePixelRatio, 0, 0, devicePixelRatio, 0, 0);
  context.fillStyle = "#000";
  context.fillRect(0, 0, width, height);
  const layers = [[source, source.isOpen ? 0.3 : 1]];
  if (pane.isMain && !source.grey) layers.splice(0, 1, [data.pictures.anatomy, 1], [source, byId("opacity").value * layers[0][1]]);
  for (const [layer, opacity] of layers) {
    Object.assign(context, { globalAlpha: opacity, imageSmoothingEnabled: layer === data.pictures.anatomy });
    context.drawImage(painted(layer), matrix.e, matrix.f, slice.width * matrix.a, slice.height * matrix.d);
  }
  Object.assign(context, { globalAlpha: 1, lineWidth: 1.25 });
  for (const [path, colour] of outlines) {
    const placed = new Path2D();
    placed.addPath(path, matrix);
    context.strokeStyle = colour;
    context.stroke(placed);
  }
  // The crosshair leaves a gap, so that the chosen voxel stays in sight.
  const [column, row] = slice.columnAndRow(view.cursor), { x, y } = matrix.transformPoint({ x: column + 0.5, y: row + 0.5 });
  const gap = Math.max(6, matrix.a, matrix.d), arms = new Path2D();
  for (const [right, down] of [[1, 0], [-1, 0], [0, 1], [0, -1]]) {
    arms.moveTo(x + right * gap, y + down * gap);
    arms.lineTo(x + right * (gap + 14), y + down * (gap + 14));
  }
  for (const [strokeStyle, lineWidth] of [["#000", 3], ["#fff", 1]]) Object.assign(context, { strokeStyle, lineWidth }).stroke(arms);
}

function labelPane({ figure, source, isMain }, slice) {
  const set = (element, key, value) => element[key] !== value && (element[key] = value);
  figure.querySelectorAll(".mark").forEach((mark, k) => set(mark, "textContent", slice.marks[k]));
  figure.querySelectorAll(".scale input").forEach((end, k) => {
    if (end !== document.activeElement) set(end, "value", String(+source.window[k].toPrecision(3)));
  });
  if (!isMain) return;
  figure.classList.toggle("undetermined", source.isOpen);
  figure.querySelector(".bar").classList.toggle("grey", source.grey);
  figure.querySelector(".scale").style.visibility = source.name === "axis" ? "hidden" : "";
  set(figure.querySelector(".unit"), "textContent", source.unit);
}

function showValues(slice) {
  const row = rowOf[placeOf(view.cursor)], mm = scannerPosition(view.cursor);
  const sides = mm.map((value, k) => `${["LR", "PA", "IS"][k][+(value >= 0)]} ${Math.abs(value).toFixed(0)}`);
  byId("voxel").textContent = `Voxel ${view.cursor.join(", ")} (${sides.join(", ")} mm)`;
  byId("place").textContent = `${slice.level + 1} of ${shape[slice.across]}`;
  Object.assign(byId("slice"), { max: shape[slice.across] - 1, value: slice.level });
  const isFitted = row >= 0 && !Number.isNaN(maps[panels[0].name][row]);
  byId("values").dataset.state = row < 0 ? "outside the mask" : !isFitted ? "not fitted" : maps.unexplained?.[row] ? "the model does not explain this voxel" : "";
  for (const output of byId("values").querySelectorAll("output")) {
    const { name, sd, step, unit } = panelNamed(output.name);
    output.parentElement.hidden = !isFitted;
    if (isFitted) output.textContent = `${formatted(maps[name][row], step)}${sd ? ` ± ${formatted(maps[sd][row], step)}` : ""} ${unit}`.trim();
  }
  plotSignal(isFitted ? row : -1);
}

function plotSignal(row) {
  const { b, names } = data.shells, { clientWidth: width, clientHeight: height } = byId("plot"), highest = Math.max(...b);
  // By the root of b, so that the low b-values do not crowd together.
  const x = (value) => 34 + (width - 52) * Math.sqrt(value / highest), y = (value) => 8 + (height - 44) * (1 - clamped(value, -0.05, 1.15) / 1.1);
  const shapes = [0, 0.5, 1].map((level) => `<path d="M34 ${y(level)}H${width - 10}" stroke="#8886"/><text x="28" y="${y(level) + 4}" text-anchor="end">${level}</text>`);
  let last = -99;
  for (const value of b) {
    if (x(value) - last > 34) shapes.push(`<text x="${(last = x(value))}" y="${height - 20}" text-anchor="middle">${Math.round(value)}</text>`);
  }
  shapes.push(`<text x="${width / 2}" y="${height - 4}" text-anchor="middle">b, s/mm²</text>`);
  b.forEach((value, shell) => {
    const measured = maps._measured[shell * maskCount + row], fitted = measured + maps._misfit[shell * maskCount + row];
    if (row < 0 || Number.isNaN(fitted)) return;
    shapes.push(`<circle cx="${x(value)}" cy="${y(measured)}" r="3" data-measured="${measured.toFixed(2)}" data-fitted="${fitted.toFixed(2)}"><title>${names[shell]}</title></circle>`);
    shapes.push(`<path d="M${x(value) - 7} ${y(fitted)}h14" stroke="#f09a2a" stroke-width="2"/>`);
  });
  byId("plot").setAttribute("viewBox", `0 0 ${width} ${height}`);
  byId("plot").innerHTML = shapes.join("");
}

function draw() {
  const slice = new Slice(view.plane, view.cursor), voxels = slice.voxels(), canvases = new Map();
  const painted = (source) => {
    if (!canvases.has(source)) canvases.set(source, source.greys ? paintedPicture(source, slice) : paintedMap(source, slice, voxels, byId("flag")?.checked));
    return canvases.get(source);
  };
  const shown = byId("outlines")?.checked ? data.regions : [];
  const outlines = shown.map((region, n) => [outline(region.voxels, slice, voxels), REGION_COLOURS[n % REGION_COLOURS.length]]);
  const stroke = new Path2D();
  for (const [column, row] of view.stroke) stroke.lineTo(column + 0.5, row + 0.5);
  outlines.push([outline(drawn, slice, voxels), DRAWN_COLOUR], [stroke, DRAWN_COLOUR]);
  // All panes are measured before any text changes, which would make the browser lay the page out again.
  for (const pane of panes) drawPane(pane, slice, painted, outlines);
  showValues(slice);
  for (const pane of panes) labelPane(pane, slice);
}
