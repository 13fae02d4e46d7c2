// The arena's buffers by time and address: what is in view, and the pointer and keys that change it.

const HEADROOM = 1.14; // Leaves space above the arena for labels.
const FEWEST_COMMANDS = 8;
const REACH = 4; // Pixels by which a pointer may miss a buffer, or move during a click.
const LEGIBLE_SHARE = 1 / 30; // Of a chart: about the room for a name.

const mean = (values) => values.reduce((sum, value) => sum + value, 0) / values.length;

class Chart {
  constructor(figure, details) {
    Object.assign(this, { figure, details, plot: figure.querySelector(".plot"), matches: null });
    const smallest = drawn.reduce((least, buffer) => Math.min(least, buffer.nbytes), Infinity);
    this.time = new Axis(plan.commands.length, FEWEST_COMMANDS);
    this.address = new Axis(plan.arena * HEADROOM, 8 * smallest);
    this.chosen = null;
    this.plot.ariaLabel = `${counted(drawn.length, "buffer")} by time and address`;
    this.listenToButtons();
    this.listenToPointer();
    this.listenToKeys();
    new ResizeObserver(() => this.draw()).observe(this.plot);
    matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => this.draw());
  }

  // Dims the others, and steps only through these. Null stands for all.
  mark(buffers) {
    this.matches = buffers && new Set(buffers.filter((buffer) => buffer.isDrawn));
    this.reset();
  }

  reset() {
    this.time.reset();
    this.address.reset();
    this.draw();
  }

  // A long program's buffers are slivers in one direction only, so that one is magnified first.
  axesFor(factor) {
    const { time, address } = this;
    const width = mean(drawn.map(({ start, end }) => end - start)) / time.span;
    const height = mean(drawn.map(({ nbytes }) => nbytes)) / address.span;
    const tooFine = [width < LEGIBLE_SHARE && time, height < LEGIBLE_SHARE && address].filter(Boolean);
    return factor > 1 && tooFine.some((axis) => axis.canZoomIn) ? tooFine : [time, address];
  }

  // Keeps in view the buffer that was last chosen, or else the peak.
  zoom(axes, factor) {
    const { start, end, offset, nbytes, isAtPeak } = this.chosen ?? drawn.findLast((each) => each.isAtPeak);
    const command = isAtPeak ? plan.peak + 0.5 : (start + end) / 2;
    for (const axis of axes) axis.zoomAbout(factor, axis === this.time ? command : offset + nbytes / 2);
    this.draw();
  }

  reveal(buffer) {
    this.chosen = buffer;
    this.time.reveal(buffer.start, buffer.end);
    this.address.reveal(buffer.offset, buffer.offset + buffer.nbytes);
    this.draw();
  }

  // `next` gives the new place from the present one, which is -1 at first.
  step(next) {
    const buffers = this.matches ? drawn.filter((buffer) => this.matches.has(buffer)) : drawn;
    const buffer =
      buffers[Math.max(0, Math.min(next(buffers.indexOf(this.chosen), buffers.length), buffers.length - 1))];
    if (!buffer) return;
    this.reveal(buffer);
    this.details.keep(buffer, this.figure);
  }

  sharesAt({ clientX, clientY }) {
    const { left, bottom, width, height } = this.plot.getBoundingClientRect();
    return [(clientX - left) / width, (bottom - clientY) / height];
  }

  bufferAt(event) {
    const [x, y] = this.sharesAt(event);
    const {
      time,
      address,
      plot: { clientWidth, clientHeight },
    } = this;
    const miss = (axis, share, low, high) =>
      Math.max(axis.shareOf(low) - share, share - axis.shareOf(high), 0);
    let [nearest, least] = [null, REACH];
    for (const buffer of drawn) {
      const across = clientWidth * miss(time, x, buffer.start, buffer.end);
      const distance = across + clientHeight * miss(address, y, buffer.offset, buffer.offset + buffer.nbytes);
      if (distance < least) [nearest, least] = [buffer, distance];
    }
    return nearest;
  }

  listenToButtons() {
    for (const button of this.figure.querySelectorAll("[data-axis]")) {
      button.onclick = () => this.zoom([this[button.dataset.axis]], Number(button.dataset.factor));
    }
    this.figure.querySelector(".reset").onclick = () => this.reset();
  }

  listenToPointer() {
    const { plot, time, address, details } = this;
    let press = null;
    const zoomAt = (event, factor) => {
      event.preventDefault();
      const [x, y] = this.sharesAt(event);
      for (const axis of this.axesFor(factor)) axis.zoom(factor, axis === time ? x : y);
      this.draw();
    };
    plot.onpointerdown = (event) => {
      if (event.button !== 0) return;
      press = { x: event.clientX, y: event.clientY, time: time.low, address: address.low, isDrag: false };
      plot.setPointerCapture(event.pointerId);
    };
    plot.onpointermove = (event) => {
      if (!press) return details.point(this.bufferAt(event));
      const [right, down] = [event.clientX - press.x, event.clientY - press.y];
      press.isDrag ||= Math.hypot(right, down) > REACH;
      if (!press.isDrag) return;
      time.moveTo(press.time - (right / plot.clientWidth) * time.span);
      address.moveTo(press.address + (down / plot.clientHeight) * address.span);
      this.draw();
    };
    plot.onpointerup = (event) => {
      const buffer = press && !press.isDrag ? this.bufferAt(event) : null;
      press = null;
      if (!buffer) return;
      this.chosen = buffer;
      details.keep(buffer, this.figure);
    };
    plot.onpointercancel = () => (press = null);
    plot.onpointerleave = () => details.point(null);
    plot.ondblclick = (event) => zoomAt(event, event.shiftKey ? 1 / 3 : 3);
    // A plain wheel still scrolls the page. Pinching a trackpad arrives as Ctrl + wheel.
    plot.onwheel = (event) => {
      if (event.ctrlKey || event.metaKey) zoomAt(event, 2 ** Math.max(-1, Math.min(-event.deltaY / 100, 1)));
    };
  }

  listenToKeys() {
    const zoomBy = (factor) => this.zoom(this.axesFor(factor), factor);
    const actions = {
      ArrowRight: () => this.step((place) => place + 1),
      ArrowLeft: () => this.step((place) => place - 1),
      Home: () => this.step(() => 0),
      End: () => this.step(() => Infinity),
      "+": () => zoomBy(2),
      "=": () => zoomBy(2),
      "-": () => zoomBy(0.5),
      0: () => this.reset(),
    };
    this.plot.onkeydown = (event) => {
      if (!actions[event.key] || event.ctrlKey || event.metaKey || event.altKey) return;
      event.preventDefault();
      actions[event.key]();
    };
  }

  // At most once a frame.
  draw() {
    this.frame ??= requestAnimationFrame(() => {
      this.frame = null;
      this.paint();
    });
  }

  paint() {
    const { figure, plot, time, address } = this;
    const commands = time
      .ticks(plot.clientWidth / 60, 10, [1, 2, 5])
      .values.filter((at) => at < plan.commands.length);
    const { step, values: addresses } = address.ticks(7, 2, [1]);
    this.label(
      ".time",
      "left",
      commands.map((at) => [time.shareOf(at + 0.5), String(at)]),
    );
    this.label(
      ".address",
      "bottom",
      addresses.map((bytes) => [address.shareOf(bytes), size(bytes, step)]),
    );
    plot.classList.toggle("zoomed", time.isZoomed || address.isZoomed);

    paintPlot(new Surface(plot, time, address), addresses, this.matches, this.details.buffer);
    const liveBytes = new Axis(plan.live[plan.peak] * HEADROOM, 0);
    paintLiveBytes(new Surface(figure.querySelector(".live"), time, liveBytes));
  }

  label(selector, edge, ticks) {
    // A label at the very end would stick out of the chart.
    const labels = ticks
      .filter(([share]) => share <= 0.97)
      .map(([share, text]) => {
        const label = element("span", "", text);
        label.style[edge] = `${100 * share}%`;
        return label;
      });
    this.figure.querySelector(selector).replaceChildren(...labels);
  }
}
