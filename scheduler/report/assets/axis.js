// The part of [0, whole] that a chart shows along one direction.

class Axis {
  constructor(whole, narrowest) {
    this.narrowest = narrowest;
    this.reset(whole);
  }

  reset(whole = this.whole) {
    this.whole = this.span = this.wanted = Math.max(whole, 1); // `wanted` is the span that the user chose.
    this.low = 0;
  }

  get isZoomed() {
    return this.span < this.whole;
  }

  get canZoomIn() {
    return this.span > this.narrowest;
  }

  // A share is 0 at the low edge of the view, and 1 at the high one.
  shareOf(value) {
    return (value - this.low) / this.span;
  }

  valueAt(share) {
    return this.low + share * this.span;
  }

  moveTo(low) {
    this.low = Math.max(0, Math.min(low, this.whole - this.span));
  }

  // The value at `share` stays where it is.
  zoom(factor, share) {
    const anchor = this.valueAt(share);
    this.span = this.wanted = this.allowed(this.span / factor);
    this.moveTo(anchor - share * this.span);
  }

  allowed(span) {
    return Math.min(Math.max(span, this.narrowest), this.whole);
  }

  zoomAbout(factor, value) {
    const share = this.shareOf(value);
    const isInView = share >= 0 && share <= 1;
    this.zoom(factor, 0.5);
    if (isInView) this.moveTo(value - this.span / 2);
  }

  // Leaves the user's zoom no more than it must for all of [low, high] to be in view, and large enough to see.
  reveal(low, high) {
    const [SMALLEST_SHARE, LARGEST_SHARE, length] = [1 / 200, 0.8, high - low];
    this.span = this.allowed(
      Math.max(Math.min(this.wanted, length / SMALLEST_SHARE), length / LARGEST_SHARE),
    );
    const isInView = low >= this.low && high <= this.low + this.span;
    this.moveTo(isInView ? this.low : (low + high - this.span) / 2);
  }

  // At most about `count` round values, which are multiples of one of `steps` times a power of `base`.
  ticks(count, base, steps) {
    const least = Math.max(this.span / count, 1);
    const unit = base ** Math.floor(Math.log(least) / Math.log(base));
    const step = unit * [...steps, base].find((each) => each * unit >= least);
    const first = Math.ceil(this.low / step);
    const length = Math.floor((this.low + this.span) / step) - first + 1;
    return { step, values: Array.from({ length }, (_, index) => (first + index) * step) };
  }
}
