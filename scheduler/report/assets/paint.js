// Draws a chart's canvases. Tens of thousands of elements would be too slow to zoom.

function palette() {
  const style = getComputedStyle(document.documentElement);
  const names =
    "panel rule ink faint live forward backward update workspace on-buffer peak refusal mono".split(" ");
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

  // Text on a patch of background, to the right of `x` if it fits there, and else to the left of `otherwise`.
  tag(colour, text, x, otherwise, y) {
    const width = this.pen.measureText(text).width + 8;
    const left = x + width <= this.width ? x : Math.max(otherwise - width, 0);
    this.fill("panel", [left, y - 8, width, 16], 0.9);
    this.write(colour, text, left + 4, y);
  }
}

function paintPlot(surface, side, gridLines, chosen) {
  for (const bytes of gridLines) surface.fill("rule", [0, surface.y(bytes), surface.width, 1], 0.6);
  if (!side.drawn.length) {
    surface.pen.textAlign = "center";
    surface.write("faint", "Nothing needs the arena", surface.width / 2, surface.height / 2);
    return;
  }
  for (const loop of side.loops) paintLoop(surface, loop);
  for (const buffer of side.drawn) paintBuffer(surface, buffer);
  paintArenaTop(surface, side);
  const [left, right] = paintPeak(surface, side);
  if (right >= 0 && left <= surface.width) {
    surface.tag("peak", `peak: ${size(side.live[side.peak])} live`, right + 2, left - 2, 10);
  }
  for (const box of chosen.map((buffer) => surface.box(buffer)).filter(Boolean)) {
    surface.pen.strokeStyle = surface.colours.ink;
    surface.pen.lineWidth = 2;
    surface.pen.strokeRect(...box);
  }
}

function paintBuffer(surface, buffer) {
  const box = surface.box(buffer);
  if (!box) return;
  const [x, y, width, height] = box;
  const [gapX, gapY] = [Number(width > 3), Number(height > 3)];
  surface.fill(buffer.colour, [x, y + gapY, width - gapX, height - gapY]);
  const corner = Math.min(7, width - gapX, height - gapY);
  if (buffer.isRefused && corner >= 3) {
    surface.pen.fillStyle = surface.colours.refusal;
    surface.pen.fill(new Path2D(`M${x} ${y + gapY}h${corner}l${-corner} ${corner}z`));
  }
  if (height >= 12 && width >= 24 && surface.pen.measureText(buffer.name).width <= width - 8) {
    surface.write("on-buffer", buffer.name, x + 4, y + height / 2 + 1);
  }
}

function paintLoop(surface, { start, end, rounds, depth, exits }) {
  const [left, right] = [Math.max(surface.x(start), 0), Math.min(surface.x(end), surface.width)];
  if (right <= left) return;
  const [text, y] = [`loop ×${digits(rounds)}${exits.length ? ", with exits" : ""}`, 20 + 15 * depth];
  surface.fill("ink", [left, y, right - left, surface.height], 0.06);
  surface.fill("faint", [left, y, right - left, 1]);
  for (const at of exits) {
    for (let dash = y; dash < surface.height; dash += 8) surface.fill("faint", [surface.x(at + 0.5), dash, 1, 4]);
  }
  if (surface.pen.measureText(text).width + 8 <= right - left) surface.write("faint", text, left + 4, y + 8);
}

function paintArenaTop(surface, side) {
  const y = surface.y(side.arena);
  for (let x = 0; x < surface.width; x += 8) surface.fill("faint", [x, y, 4, 1]);
  const isPeakOnLeft = surface.x(side.peak) < surface.width / 2;
  surface.tag("faint", `arena: ${size(side.arena)}`, isPeakOnLeft ? Infinity : 0, surface.width, y - 9);
}

function paintPeak(surface, side) {
  const left = Math.min(surface.x(side.peak), surface.x(side.commands.length) - 1);
  const right = Math.max(surface.x(side.peak + 1), left + 1);
  surface.fill("peak", [left, 0, right - left, surface.height], 0.14);
  for (const x of [left, right - 1]) surface.fill("peak", [x, 0, 1, surface.height]);
  return [left, right];
}

// Each column of pixels shows the most that is live at any of its commands.
function paintLiveBytes(surface, side) {
  if (!side.drawn.length) return;
  const columns = new Path2D(); // One shape, or they would show seams between device pixels.
  for (let x = 0; x < surface.width; x++) {
    const [from, to] = [x, x + 1].map((edge) => surface.time.valueAt(edge / surface.width));
    const most = side.live.slice(Math.floor(from), Math.ceil(to)).reduce((a, b) => Math.max(a, b), 0);
    columns.rect(x, surface.y(most), 1, surface.height);
  }
  surface.pen.fillStyle = surface.colours.live;
  surface.pen.fill(columns);
  paintPeak(surface, side);
}
