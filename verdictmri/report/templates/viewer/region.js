// The region that the reader draws: its voxels, its statistics, and its NIfTI mask.
const undoSteps = [];

function changeRegion(voxels, value) {
  const changed = voxels.filter((voxel) => drawn[voxel] !== value);
  for (const voxel of changed) drawn[voxel] = value;
  if (changed.length) undoSteps.push({ changed, value });
  showRegion();
}

function undo() {
  const { changed = [], value } = undoSteps.pop() ?? {};
  for (const voxel of changed) drawn[voxel] = 1 - value;
  showRegion();
}

// The voxels whose centres the stroke encloses. A stroke that encloses none takes those under it, so a tap marks one.
function enclosedBy(stroke, slice) {
  const voxels = slice.voxels(), found = [];
  for (let row = 0; row < slice.height; row++) {
    const crossings = stroke.flatMap(([x, y], n) => {
      const [nextX, nextY] = stroke[(n + 1) % stroke.length];
      return y > row !== nextY > row ? [x + ((row - y) * (nextX - x)) / (nextY - y)] : [];
    });
    for (let column = 0; crossings.length && column < slice.width; column++) {
      if (crossings.filter((x) => x < column).length % 2) found.push(voxels[column + row * slice.width]);
    }
  }
  const under = stroke.map((point) => point.map(Math.round)).filter(([x, y]) => x >= 0 && y >= 0 && x < slice.width && y < slice.height);
  return found.length ? found : [...new Set(under.map(([column, row]) => voxels[column + row * slice.width]))];
}

function drawnVoxels() {
  const voxels = [];
  for (let voxel = 0; voxel < voxelCount; voxel++) if (drawn[voxel]) voxels.push(voxel);
  return voxels;
}

// As `group` computes them: over the fitted voxels, with linear quantiles and the sample's SD.
function statisticsOf(values) {
  const sorted = Float64Array.from(values).sort(), mean = sorted.reduce((sum, value) => sum + value, 0) / sorted.length;
  const quantile = (share) => {
    const place = share * (sorted.length - 1), below = Math.floor(place);
    return sorted[below] + (place - below) * (sorted[Math.ceil(place)] - sorted[below]);
  };
  const sd = Math.sqrt(sorted.reduce((sum, value) => sum + (value - mean) ** 2, 0) / (sorted.length - 1));
  return { median: quantile(0.5), q25: quantile(0.25), q75: quantile(0.75), mean, sd };
}

function showRegion() {
  const voxels = drawnVoxels(), rows = voxels.map((voxel) => rowOf[voxel]).filter((row) => row >= 0 && !Number.isNaN(maps[panels[0].name][row]));
  const ml = +(voxels.length * data.voxelMl).toPrecision(3);
  byId("region-size").textContent = `${voxels.length} voxels, ${ml} mL; ${rows.length} of them were fitted.`;
  byId("drawn").hidden = byId("drawn-summary").hidden = !voxels.length;
  byId("undo").disabled = !undoSteps.length;
  for (const line of byId("drawn").querySelectorAll("tr[data-map]")) {
    const { name, step } = panelNamed(line.dataset.map), found = statisticsOf(rows.map((row) => maps[name][row]).filter(Number.isFinite));
    for (const cell of line.querySelectorAll("td[data-is]")) {
      cell.textContent = Number.isFinite(found[cell.dataset.is]) ? formatted(found[cell.dataset.is], step) : "n/a";
    }
  }
  const median = byId("drawn").querySelector("td[data-is=median]").textContent;
  byId("drawn-summary").textContent = `Region: ${ml} mL, median ${panels[0].name} ${median}`;
  draw();
}

async function saveRegion() {
  const stream = new Blob([bytesOf(data.header), drawn]).stream().pipeThrough(new CompressionStream("gzip"));
  const label = byId("region-name").value.replace(/[^A-Za-z0-9]/g, "") || "lesion";
  const href = URL.createObjectURL(await new Response(stream).blob());
  Object.assign(document.createElement("a"), { href, download: `${data.scan}_label-${label}_mask.nii.gz` }).click();
}
