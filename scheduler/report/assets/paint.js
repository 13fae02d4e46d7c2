// Draws a chart's canvases. Tens of thousands of elements would be too slow to zoom.

const DIMMED = 0.16; // The opacity of a buffer that a search leaves out.
const FEWEST_LETTERS = 8; // Of a name that is cut short.

function palette() {
  const style = getComputedStyle(document.documentElement);
  const names = [
    ...Object.keys(KIND_NAMES),
    ..."panel rule ink faint live on-buffer peak refusal mono".split(" "),
  ];
  return Object.fromEntries(names.map((name) => [name, style.getPropertyValue(`--${name}`)]));
}

class Surface {
  constructor(canvas, time, address) {
    Object.assign(this, { time, address, width: canvas.clientWidth, height: canvas.clientHeight });
    canvas.width = Math.round(this.width * devicePixelRatio);
    canvas.height = Math.round(this.height * devicePixelRatio);
    this.pen = canvas.getContext("2d");
    this.pen.scale(devicePixelRatio, devicePixelRatio);
    this.colours = palette();
    this.pen.font = `11px ${this.colours.mono}`;
    this.pen.textBaseline = "middle";
    this.letterWidth = this.pen.measureText("m").width;
  }

  x(command) {
    return Math.round(this.time.shareOf(command) * this.width);
  }

  y(bytes) {
    return Math.round((1 - this.address.shareOf(bytes)) * this.height);
  }

  // The part in view, and never under a pixel, so that no buffer vanishes. Null if there is none.
  box({ start, end, offset, nbytes }) {
    const [left, right, top, bottom] = [this.x(start), this.x(end), this.y(offset + nbytes), this.y(offset)];
    if (right < 0 || left > this.width || bottom < 0 || top > this.height) return null;
    const [x, y] = [Math.min(Math.max(left, 0), this.width - 1), Math.min(Math.max(top, 0), this.height - 1)];
    return [
      x,
      y,
      Math.max(Math.min(right, this.width) - x, 1),
      Math.max(Math.min(bottom, this.height) - y, 1),
    ];
  }

  fill(colour, box, opacity = 1) {
    this.pen.globalAlpha = opacity;
    this.pen.fillStyle = this.colours[colour];
    this.pen.fillRect(...box);
    this.pen.globalAlpha = 1;
  }

  write(colour, text, x, y) {
    this.pen.fillStyle = this.colours[colour];
    this.pen.fillText(text, x, y);
  }

  outline(box, width) {
    this.pen.strokeStyle = this.colours.ink;
    this.pen.lineWidth = width;
    this.pen.strokeRect(...box);
  }

  // Text on a patch of background, to the right of `x` if it fits there, and else to the left of `otherwise`.
  tag(colour, text, x, otherwise, y) {
    const width = this.pen.measureText(text).width + 8;
    const left = x + width <= this.width ? x : Math.max(otherwise - width, 0);
    this.fill("panel", [left, y - 8, width, 16], 0.9);
    this.write(colour, text, left + 4, y);
  }
}

function paintPlot(surface, gridLines, matches, chosen) {
  for (const bytes of gridLines) surface.fill("rule", [0, surface.y(bytes), surface.width, 1], 0.6);
  for (const loop of plan.loops) paintLoop(surface, loop);
  for (const buffer of drawn) paintBuffer(surface, buffer, matches && !matches.has(buffer));
  // The outline shows even a match that is thinner than a pixel.
  for (const box of [...(matches ?? [])].map((buffer) => surface.box(buffer)))
    if (box) surface.outline(box, 1);
  paintArenaTop(surface);
  const [left, right] = paintPeak(surface);
  if (right >= 0 && left <= surface.width) {
    surface.tag("peak", `peak: ${size(plan.live[plan.peak])} live`, right + 2, left - 2, 10);
  }
  const box = chosen?.isDrawn && surface.box(chosen);
  if (box) surface.outline(box, 2.5);
}

function paintBuffer(surface, buffer, isDimmed) {
  const box = surface.box(buffer);
  if (!box) return;
  const [left, y, whole, height] = box;
  const [right, gap] = [left + whole - Number(whole > 3), Number(height > 3)];
  for (const { start, end, kind, label } of buffer.stretches) {
    const x = Math.min(Math.max(surface.x(start), left), right - 1);
    const width = Math.min(Math.max(surface.x(end), x + 1), right) - x;
    if (surface.x(end) < 0 || surface.x(start) > surface.width) continue;
    surface.fill(kind, [x, y + gap, width, height - gap], isDimmed ? DIMMED : 1);
    const text = height >= 12 && !isDimmed && shortened(label, Math.floor((width - 8) / surface.letterWidth));
    if (text) surface.write("on-buffer", text, x + 4, y + height / 2 + 1);
  }
  const corner = Math.min(7, right - left, height - gap);
  if (buffer.isRefused && !isDimmed && corner >= 3) {
    surface.pen.fillStyle = surface.colours.refusal;
    surface.pen.fill(new Path2D(`M${left} ${y + gap}h${corner}l${-corner} ${corner}z`));
  }
}

// Layers' names differ at the end, so that is the part that stays.
function shortened(name, letters) {
  if (name.length <= letters) return name;
  return letters < FEWEST_LETTERS ? "" : `…${name.slice(1 - letters)}`;
}

function paintLoop(surface, { start, end, rounds, depth, exits }) {
  const [left, right] = [Math.max(surface.x(start), 0), Math.min(surface.x(end), surface.width)];
  if (right <= left) return;
  const [text, y] = [`loop ×${digits(rounds)}${exits.length ? ", with exits" : ""}`, 20 + 15 * depth];
  surface.fill("ink", [left, y, right - left, surface.height], 0.06);
  surface.fill("faint", [left, y, right - left, 1]);
  for (const at of exits) {
    for (let dash = y; dash < surface.height; dash += 8)
      surface.fill("faint", [surface.x(at + 0.5), dash, 1, 4]);
  }
  if (surface.pen.measureText(text).width + 8 <= right - left) surface.write("faint", text, left + 4, y + 8);
}

function paintArenaTop(surface) {
  const y = surface.y(plan.arena);
  for (let x = 0; x < surface.width; x += 8) surface.fill("faint", [x, y, 4, 1]);
  const isPeakOnLeft = surface.x(plan.peak) < surface.width / 2;
  surface.tag("faint", `arena: ${size(plan.arena)}`, isPeakOnLeft ? Infinity : 0, surface.width, y - 9);
}

function paintPeak(surface) {
  const left = Math.min(surface.x(plan.peak), surface.x(plan.commands.length) - 1);
  const right = Math.max(surface.x(plan.peak + 1), left + 1);
  surface.fill("peak", [left, 0, right - left, surface.height], 0.14);
  for (const x of [left, right - 1]) surface.fill("peak", [x, 0, 1, surface.height]);
  return [left, right];
}

// Each column of pixels shows the most that is live at any of its commands.
function paintLiveBytes(surface) {
  const columns = new Path2D(); // One shape, or they would show seams between device pixels.
  for (let x = 0; x < surface.width; x++) {
    const [from, to] = [x, x + 1].map((edge) => surface.time.valueAt(edge / surface.width));
    const most = plan.live.slice(Math.floor(from), Math.ceil(to)).reduce((a, b) => Math.max(a, b), 0);
    columns.rect(x, surface.y(most), 1, surface.height);
  }
  surface.pen.fillStyle = surface.colours.live;
  surface.pen.fill(columns);
  paintPeak(surface);
}
