// Draws the meshes of reports/viewer.py with a depth buffer on a 2D canvas, as hospital computers
// and remote desktops often have no WebGL. World axes are L, P, S; screen axes are right, up, out.
const viewer = document.getElementById("viewer");
const canvas = viewer.querySelector("canvas");
const context = canvas.getContext("2d");
const scene = JSON.parse(document.getElementById("viewer-scene").textContent);
const toggles = [...viewer.querySelectorAll("input")];
const size = canvas.width;
const image = context.createImageData(size, size);
const depths = new Float32Array(size * size);

const dot = (a, b) => a[0] * b[0] + a[1] * b[1] + a[2] * b[2];
const cross = (a, b) => [0, 1, 2].map((n) => a[(n + 1) % 3] * b[(n + 2) % 3] - a[(n + 2) % 3] * b[(n + 1) % 3]);
const normalize = (a) => a.map((value) => value / Math.hypot(...a));
const LIGHT = normalize([-0.3, 0.45, 1]);
let axes, zoom, offset, isFrameRequested = false;

async function decodeIntegers(text) {
  const compressed = new Blob([Uint8Array.from(atob(text), (character) => character.charCodeAt(0))]);
  const stream = compressed.stream().pipeThrough(new DecompressionStream("deflate"));
  const bytes = new Uint8Array(await new Response(stream).arrayBuffer());
  const count = bytes.length / 4, values = new Int32Array(count);
  for (let n = 0, sum = 0; n < count; n++) {
    sum += bytes[n] | (bytes[count + n] << 8) | (bytes[2 * count + n] << 16) | (bytes[3 * count + n] << 24);
    values[n] = sum;
  }
  return values;
}

async function decodeLayer(layer) {
  const [coordinates, triangles, shades] = await Promise.all([layer.vertices, layer.triangles, layer.shades].map(decodeIntegers));
  const count = shades.length;
  const vertices = Array.from(shades, (_, n) => [coordinates[n], coordinates[count + n], coordinates[2 * count + n]]);
  const normals = vertices.map(() => [0, 0, 0]);
  for (let n = 0; n < triangles.length; n += 3) {
    const [a, b, c] = [0, 1, 2].map((corner) => vertices[triangles[n + corner]]);
    const normal = cross(b.map((value, axis) => value - a[axis]), c.map((value, axis) => value - a[axis]));
    for (let item = 0; item < 9; item++) normals[triangles[n + (item % 3)]][(item / 3) | 0] += normal[(item / 3) | 0];
  }
  const [x, y, z, light] = [0, 1, 2, 3].map(() => new Float32Array(count));
  return { rgb: layer.rgb, vertices, triangles, shades, normals: normals.map(normalize), x, y, z, light };
}

function drawLayer({ rgb, vertices, triangles, shades, normals, x, y, z, light }) {
  const scale = (zoom * size) / scene.width, pixels = image.data, [red, green, blue] = rgb;
  const worldLight = [0, 1, 2].map((n) => dot(LIGHT, axes.map((axis) => axis[n])));
  vertices.forEach((vertex, n) => {
    x[n] = size / 2 + offset[0] * zoom + scale * dot(vertex, axes[0]);
    y[n] = size / 2 + offset[1] * zoom - scale * dot(vertex, axes[1]);
    z[n] = dot(vertex, axes[2]);
    light[n] = shades[n] * (0.3 + 0.7 * (Math.abs(dot(normals[n], worldLight)) || 0));
  });
  for (let n = 0; n < triangles.length; n += 3) {
    const a = triangles[n], b = triangles[n + 1], c = triangles[n + 2];
    const area = (x[b] - x[a]) * (y[c] - y[a]) - (x[c] - x[a]) * (y[b] - y[a]);
    if (area === 0) continue;
    const left = Math.max(Math.ceil(Math.min(x[a], x[b], x[c])), 0), right = Math.min(Math.max(x[a], x[b], x[c]), size - 1);
    const top = Math.max(Math.ceil(Math.min(y[a], y[b], y[c])), 0), bottom = Math.min(Math.max(y[a], y[b], y[c]), size - 1);
    for (let row = top; row <= bottom; row++) {
      for (let column = left; column <= right; column++) {
        const u = ((x[b] - column) * (y[c] - row) - (x[c] - column) * (y[b] - row)) / area;
        const v = ((x[c] - column) * (y[a] - row) - (x[a] - column) * (y[c] - row)) / area;
        const w = 1 - u - v, index = row * size + column;
        if (u < -1e-5 || v < -1e-5 || w < -1e-5) continue;
        const depth = u * z[a] + v * z[b] + w * z[c];
        if (depth <= depths[index]) continue;
        depths[index] = depth;
        const shade = u * light[a] + v * light[b] + w * light[c];
        pixels[4 * index] = shade * red;
        pixels[4 * index + 1] = shade * green;
        pixels[4 * index + 2] = shade * blue;
      }
    }
  }
}

function drawDirectionLetters() {
  Object.assign(context, { font: "bold 20px sans-serif", textAlign: "center", textBaseline: "middle", fillStyle: "#56616e" });
  ["LR", "PA", "SI"].forEach((letters, n) => {
    const length = Math.hypot(axes[0][n], axes[1][n]);
    if (length < 0.5) return;
    [1, -1].forEach((sign, end) => {
      const radius = (sign * (size / 2 - 14)) / length;
      context.fillText(letters[end], size / 2 + radius * axes[0][n], size / 2 - radius * axes[1][n]);
    });
  });
}

function requestFrame() {
  if (isFrameRequested) return;
  isFrameRequested = true;
  viewer.ariaBusy = "true";
  requestAnimationFrame(() => {
    isFrameRequested = false;
    image.data.fill(255);
    depths.fill(-Infinity);
    layers.filter((_, index) => toggles[index].checked).forEach(drawLayer);
    context.putImageData(image, 0, 0);
    drawDirectionLetters();
    viewer.ariaBusy = "false";
  });
}

function setAxes(direction, up) {
  const out = normalize(direction), right = normalize(cross(up, out));
  axes = [right, cross(out, right), out];
  requestFrame();
}

function resetView(direction) {
  [zoom, offset] = [1, [0, 0]];
  setAxes(direction, Math.abs(normalize(direction)[2]) < 0.99 ? [0, 0, 1] : [0, -1, 0]);
}

// The surface follows the pointer, so the camera moves against it.
function rotateView(rightRad, downRad) {
  const mix = (first, second, angle) => first.map((value, n) => value * Math.cos(angle) + second[n] * Math.sin(angle));
  const out = mix(axes[2], axes[0], -rightRad);
  setAxes(mix(out, axes[1], downRad), mix(axes[1], out, -downRad));
}

function zoomView(factor) {
  zoom = Math.min(Math.max(zoom * factor, 0.5), 12);
  requestFrame();
}

viewer.hidden = false;
const layers = await Promise.all(scene.layers.map(decodeLayer));
let pointer = null;
canvas.addEventListener("pointerdown", (event) => {
  pointer = event;
  canvas.setPointerCapture(event.pointerId);
});
canvas.addEventListener("lostpointercapture", () => (pointer = null));
canvas.addEventListener("pointermove", (event) => {
  if (event.pointerId !== pointer?.pointerId) return;
  const moves = [event.clientX - pointer.clientX, event.clientY - pointer.clientY].map((move) => move / canvas.clientWidth);
  pointer = event;
  if (!event.shiftKey) return rotateView(Math.PI * moves[0], Math.PI * moves[1]);
  offset = offset.map((value, n) => value + (moves[n] * size) / zoom);
  requestFrame();
});
canvas.addEventListener("wheel", (event) => {
  if (document.activeElement !== canvas) return; // The page scrolls until the view is clicked.
  event.preventDefault();
  zoomView(1.15 ** -Math.sign(event.deltaY));
}, { passive: false });
canvas.addEventListener("keydown", (event) => {
  const steps = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] }[event.key];
  if (!steps) return;
  event.preventDefault();
  rotateView(...steps.map((step) => (step * Math.PI) / 12));
});
for (const button of viewer.querySelectorAll("button")) {
  const { direction, zoomFactor } = button.dataset;
  button.addEventListener("click", () => (direction ? resetView(JSON.parse(direction)) : zoomView(Number(zoomFactor))));
}
viewer.addEventListener("change", requestFrame);
resetView(scene.direction);
