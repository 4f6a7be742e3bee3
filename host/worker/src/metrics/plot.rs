//! `plot_loss`: draws a metric against the step, both as it was logged and smoothed.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};

use plotters::prelude::*;

const WIDTH: u32 = 640;
const HEIGHT: u32 = 480;
/// Past this many points, neighbouring ones are averaged, so that a curve's memory stays bounded.
const MAX_POINTS: usize = 2048;
const FONT: &str = "sans-serif";
const LINE_COLOR: RGBColor = RGBColor(0x1f, 0x77, 0xb4);

/// The logged values of some neighbouring steps, which are drawn as one point at their mean.
#[derive(Clone, Copy, Default)]
struct Bin {
    step_sum: f64,
    value_sum: f64,
    count: f64,
}

pub struct Curve {
    metric: String,
    steps_per_bin: u64,
    bins: BTreeMap<u64, Bin>,
}

impl Curve {
    pub fn new(metric: &str) -> Self {
        Self { metric: metric.to_owned(), steps_per_bin: 1, bins: BTreeMap::new() }
    }

    pub fn add(&mut self, step: u64, value: f64) {
        // A larger value would overflow the arithmetic of the axes.
        self.merge(Bin { step_sum: step as f64, value_sum: value.clamp(-1e30, 1e30), count: 1.0 });
        if self.bins.len() > MAX_POINTS {
            self.steps_per_bin *= 2;
            for bin in std::mem::take(&mut self.bins).into_values() {
                self.merge(bin);
            }
        }
    }

    fn merge(&mut self, other: Bin) {
        let mean_step = (other.step_sum / other.count) as u64;
        let bin = self.bins.entry(mean_step / self.steps_per_bin).or_default();
        bin.step_sum += other.step_sum;
        bin.value_sum += other.value_sum;
        bin.count += other.count;
    }

    pub fn write_png(&self, out: impl Write) -> io::Result<()> {
        let mut pixels = vec![0; 3 * (WIDTH * HEIGHT) as usize];
        self.draw(&mut pixels).map_err(|cause| io::Error::other(cause.to_string()))?;
        let mut encoder = png::Encoder::new(out, WIDTH, HEIGHT);
        encoder.set_color(png::ColorType::Rgb);
        let encode = || {
            let mut image = encoder.write_header()?;
            image.write_image_data(&pixels)?;
            image.finish()
        };
        encode().map_err(|error| match error {
            png::EncodingError::IoError(cause) => cause,
            other => io::Error::other(other),
        })
    }

    fn draw<'a>(&self, pixels: &'a mut [u8]) -> Result<(), Box<dyn Error + 'a>> {
        plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
            .map_err(|_| "the font is damaged")?;
        let points: Vec<_> =
            self.bins.values().map(|bin| (bin.step_sum / bin.count, bin.value_sum / bin.count)).collect();
        let low = points.iter().fold(f64::MAX, |low, (_, value)| low.min(*value));
        let high = points.iter().fold(f64::MIN, |high, (_, value)| high.max(*value));
        let margin = (0.05 * (high - low)).max(1e-3 * high.abs()).max(1e-6);
        let last_step = points.last().map_or(1.0, |(step, _)| step.max(1.0));

        let area = BitMapBackend::with_buffer(pixels, (WIDTH, HEIGHT)).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("training {}", self.metric), (FONT, 22))
            .margin(15)
            .x_label_area_size(45)
            .y_label_area_size(70)
            .build_cartesian_2d(0.0..1.02 * last_step, low - margin..high + margin)?;
        chart
            .configure_mesh()
            .max_light_lines(0)
            .label_style((FONT, 15))
            .x_desc("step")
            .y_desc(&self.metric)
            .x_labels(last_step.min(8.0) as usize + 1)
            .x_label_formatter(&|step| format!("{step:.0}"))
            .draw()?;
        for (label, style, line) in [
            ("original", LINE_COLOR.mix(0.4).stroke_width(1), points.clone()),
            ("smoothed", LINE_COLOR.stroke_width(2), smoothed(&points)),
        ] {
            let series = LineSeries::new(line, style.filled()).point_size(if points.len() < 30 { 2 } else { 0 });
            chart
                .draw_series(series)?
                .label(label)
                .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
        }
        let mut legend = chart.configure_series_labels();
        legend
            .position(SeriesLabelPosition::UpperRight)
            .label_font((FONT, 15))
            .background_style(WHITE.mix(0.8))
            .draw()?;
        Ok(area.present()?)
    }
}

/// An exponential moving average that remembers longer on a longer curve, as LLaMA-Factory's does.
fn smoothed(points: &[(f64, f64)]) -> Vec<(f64, f64)> {
    let decay = 0.9 * (points.len() as f64 / 40.0).tanh();
    let mut average = points.first().map_or(0.0, |(_, value)| *value);
    let mut smoothed = Vec::new();
    for &(step, value) in points {
        average = decay * average + (1.0 - decay) * value;
        smoothed.push((step, average));
    }
    smoothed
}
