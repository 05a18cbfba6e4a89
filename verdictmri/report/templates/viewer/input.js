// Mouse, touch and keys, as in a PACS viewer.
const PIXELS_PER_SLICE = 12, MOST_ZOOM = 30;
const currentSlice = () => new Slice(view.plane, view.cursor);
const tool = () => document.querySelector("[name=tool]:checked").value;

function moveCursor(index) {
  view.cursor = index.map((value, axis) => clamped(Math.round(value), 0, shape[axis] - 1));
  draw();
}

function stepSlices(count) {
  const { across } = currentSlice();
  if (!view.stroke.length) moveCursor(view.cursor.map((value, axis) => value + count * (axis === across)));
}

// The column and row of the slice under a point of the screen.
function pointed(pane, { clientX, clientY }) {
  const box = pane.canvas.getBoundingClientRect();
  const { x, y } = placement(pane, currentSlice()).inverse().transformPoint({ x: clientX - box.left, y: clientY - box.top });
  return [x - 0.5, y - 0.5];
}

// What was under `from` comes to lie under `to`.
function panAndZoom(pane, from, to, factor) {
  const slice = currentSlice(), held = slice.index(...pointed(pane, from));
  view.zoom = clamped(view.zoom * factor, 0.5, MOST_ZOOM);
  const now = slice.index(...pointed(pane, to));
  view.centre = view.centre.map((value, axis) => clamped(value + held[axis] - now[axis], 0, shape[axis] - 1));
  draw();
}

function zoomOnCursor(factor) {
  view.zoom = clamped(view.zoom * factor, 0.5, MOST_ZOOM);
  view.centre = [...view.cursor];
  draw();
}

// Right widens the window, and down raises its middle.
function dragWindow({ source }, right, down) {
  const [low, high] = source.window, width = (high - low) * Math.exp(right / 200), middle = (low + high) / 2 + ((high - low) * down) / 300;
  source.window = [middle - width / 2, middle + width / 2];
  draw();
}

function listenToPointers(pane) {
  const pointers = new Map(), { canvas } = pane;
  let action = "", start, slicesDragged;
  const middle = ([a, b]) => ({ clientX: (a.clientX + b.clientX) / 2, clientY: (a.clientY + b.clientY) / 2 });
  const apart = ([a, b]) => Math.hypot(a.clientX - b.clientX, a.clientY - b.clientY) || 1;

  function act(before, event) {
    if (action === "point") moveCursor(currentSlice().index(...pointed(pane, event)));
    if (action === "pan") panAndZoom(pane, before, event, 1);
    if (action === "window") dragWindow(pane, event.clientX - before.clientX, event.clientY - before.clientY);
    if (action === "draw" || action === "erase") view.stroke.push(pointed(pane, event)), draw();
    if (action === "slices") {
      const count = Math.round((start.clientY - event.clientY) / PIXELS_PER_SLICE) - slicesDragged;
      slicesDragged += count;
      stepSlices(count);
    }
  }

  canvas.onpointerdown = (event) => {
    canvas.setPointerCapture(event.pointerId);
    document.activeElement.blur();
    pointers.set(event.pointerId, event);
    action = pointers.size > 1 ? "pinch" : event.button === 2 ? "window" : event.button === 1 || event.shiftKey ? "pan" : tool();
    [start, slicesDragged, view.stroke] = [event, 0, []];
    // A finger may be the first of two, so it acts only once it moves or lifts.
    if (event.pointerType !== "touch" || action === "draw" || action === "erase") act(event, event);
  };
  canvas.onpointermove = (event) => {
    if (!pointers.has(event.pointerId)) return;
    const before = pointers.get(event.pointerId), earlier = [...pointers.values()];
    pointers.set(event.pointerId, event);
    const now = [...pointers.values()];
    if (now.length === 2) panAndZoom(pane, middle(earlier), middle(now), apart(now) / apart(earlier));
    else act(before, event);
  };
  canvas.onpointerup = canvas.onpointercancel = (event) => {
    if (!pointers.delete(event.pointerId)) return;
    const { stroke } = view, isTap = apart([start, event]) < 4 && action !== "pinch" && event.button === 0;
    view.stroke = [];
    if (event.type === "pointercancel") draw();
    else if (stroke.length) changeRegion(enclosedBy(stroke, currentSlice()), +(action === "draw"));
    else if (isTap) moveCursor(currentSlice().index(...pointed(pane, event)));
  };
  canvas.oncontextmenu = canvas.onmousedown = (event) => event.preventDefault();
}

// A mouse's notch is one slice, and a touchpad's many small steps add up to one.
function listenToWheel(pane) {
  let turned = 0;
  pane.canvas.addEventListener("wheel", (event) => {
    event.preventDefault();
    if (event.ctrlKey) return panAndZoom(pane, event, event, Math.exp(-clamped(event.deltaY, -25, 25) / 100));
    turned += event.deltaMode ? 40 * Math.sign(event.deltaY) : event.deltaY;
    if (Math.abs(turned) >= 40) stepSlices(-Math.sign(turned)), (turned = 0);
  }, { passive: false });
}

function onKey(event) {
  const { key, target } = event, isTyping = target.matches("select, input:not([type=checkbox], [name=tool])");
  const isBelow = document.querySelector(".viewer").getBoundingClientRect().bottom < 150;
  if (isTyping || isBelow || event.altKey || ((event.ctrlKey || event.metaKey) && key !== "z")) return;
  const arrow = { ArrowRight: [1, 0], ArrowLeft: [-1, 0], ArrowDown: [0, 1], ArrowUp: [0, -1] }[key];
  const slices = { ArrowRight: 1, ArrowUp: 1, PageUp: 1, ArrowLeft: -1, ArrowDown: -1, PageDown: -1 }[key];
  const button = { "+": "zoom-in", "=": "zoom-in", "-": "zoom-out", r: "reset", z: "undo" }[key];
  if (arrow && event.shiftKey) moveCursor(currentSlice().index(...currentSlice().columnAndRow(view.cursor).map((value, k) => value + arrow[k])));
  else if (slices) stepSlices(slices);
  else if (button) byId(button).click();
  else return;
  event.preventDefault();
}

// To the region's own voxel that is nearest to its middle.
function goTo(marked) {
  const middle = boxAround((voxel) => marked[voxel]).map(([low, high]) => (low + high) / 2);
  let nearest = view.cursor, least = Infinity;
  marked.forEach((isMarked, voxel) => {
    if (!isMarked) return;
    const index = strides.map((stride, axis) => Math.floor(voxel / stride) % shape[axis]);
    const distance = Math.hypot(...index.map((value, axis) => (value - middle[axis]) * size[axis]));
    if (distance < least) [nearest, least] = [index, distance];
  });
  if (view.zoom > 1) view.centre = [...nearest];
  moveCursor(nearest);
}

for (const pane of panes) {
  listenToPointers(pane);
  if (pane.figure.closest(".station")) listenToWheel(pane); // over the other maps, the wheel scrolls the page
  pane.figure.querySelectorAll(".scale input").forEach((end, k) => (end.onchange = () => {
    const window = pane.source.window.with(k, end.valueAsNumber);
    if (window[0] < window[1]) pane.source.window = window;
    end.blur();
    draw();
  }));
}
document.addEventListener("keydown", onKey);
byId("plane").value = view.plane;
byId("plane").onchange = ({ target }) => {
  view.plane = +target.value;
  if (view.zoom > 1) view.centre = [...view.cursor];
  target.blur();
  draw();
};
byId("shown").onchange = ({ target }) => ((view.main = panelNamed(target.value)), target.blur(), draw());
byId("slice").oninput = ({ target }) => stepSlices(target.value - currentSlice().level);
for (const id of ["opacity", "flag", "outlines"]) byId(id)?.addEventListener("input", draw);
const BUTTONS = {
  "slice-down": () => stepSlices(-1),
  "slice-up": () => stepSlices(1),
  "zoom-in": () => zoomOnCursor(1.5),
  "zoom-out": () => zoomOnCursor(1 / 1.5),
  reset: () => (resetView(), draw()),
  undo,
  clear: () => changeRegion(drawnVoxels(), 0),
  save: saveRegion,
};
for (const [id, action] of Object.entries(BUTTONS)) byId(id).onclick = action;
document.querySelectorAll("button[data-region]").forEach((button, n) => {
  button.style.borderLeftColor = REGION_COLOURS[n % REGION_COLOURS.length];
  button.onclick = () => (goTo(data.regions[n].voxels), scrollTo(0, 0));
});
document.documentElement.style.setProperty("--ramp", RAMP.map((colour) => `rgb(${colour})`).join());
resetView();
view.cursor = view.centre.map(Math.round);
if (data.regions.length) goTo(data.regions[0].voxels);
showRegion();
new ResizeObserver(draw).observe(document.querySelector(".station"));
matchMedia("print").addEventListener("change", draw);
document.body.dataset.ready = "true";
