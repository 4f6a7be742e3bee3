//! `plot_loss`: a loss against the step, as it was logged and smoothed.

use std::collections::BTreeMap;
use std::error::Error;
use std::io::{self, Write};

use plotters::prelude::*;

const SIZE: (u32, u32) = (640, 480);
/// Past this many, neighbouring entries are averaged.
const MAX_POINTS: usize = 2048;
const FONT: &str = "sans-serif";
const INK: RGBColor = RGBColor(0x1f, 0x77, 0xb4);

pub struct Curve {
    key: String,
    /// The steps in a bin.
    width: u64,
    /// The sums of steps and of losses, and their count.
    bins: BTreeMap<u64, [f64; 3]>,
}

impl Curve {
    pub fn new(key: &str) -> Self {
        Self { key: key.to_owned(), width: 1, bins: BTreeMap::new() }
    }

    pub fn is_empty(&self) -> bool {
        self.bins.is_empty()
    }

    pub fn add(&mut self, step: u64, loss: f64) {
        // Beyond this, the axes' arithmetic would overflow.
        self.merge([step as f64, loss.clamp(-1e30, 1e30), 1.0]);
        if self.bins.len() > MAX_POINTS {
            self.width *= 2;
            std::mem::take(&mut self.bins).into_values().for_each(|bin| self.merge(bin));
        }
    }

    fn merge(&mut self, sums @ [steps, _, count]: [f64; 3]) {
        let bin = self.bins.entry((steps / count) as u64 / self.width).or_default();
        *bin = std::array::from_fn(|at| bin[at] + sums[at]);
    }

    pub fn write_png(&self, out: impl Write) -> io::Result<()> {
        let mut pixels = vec![0; 3 * (SIZE.0 * SIZE.1) as usize];
        self.draw(&mut pixels).map_err(|cause| io::Error::other(cause.to_string()))?;
        let mut encoder = png::Encoder::new(out, SIZE.0, SIZE.1);
        encoder.set_color(png::ColorType::Rgb);
        let encoded =
            encoder.write_header().and_then(|mut image| image.write_image_data(&pixels).and_then(|()| image.finish()));
        encoded.map_err(|error| match error {
            png::EncodingError::IoError(cause) => cause,
            other => io::Error::other(other),
        })
    }

    fn draw<'a>(&self, pixels: &'a mut [u8]) -> Result<(), Box<dyn Error + 'a>> {
        plotters::style::register_font(FONT, FontStyle::Normal, dejavu::sans::regular())
            .map_err(|_| "the font is damaged")?;
        let points: Vec<_> = self.bins.values().map(|[steps, losses, count]| (steps / count, losses / count)).collect();
        // An exponential average that remembers longer on a longer curve, as LLaMA-Factory's does.
        let kept = 0.9 * (points.len() as f64 / 40.0).tanh();
        let smoothed = points.iter().scan(None, |mean: &mut Option<f64>, (step, loss)| {
            Some((*step, *mean.insert(kept * mean.unwrap_or(*loss) + (1.0 - kept) * loss)))
        });
        let (low, high) =
            points.iter().fold((f64::MAX, f64::MIN), |(low, high), (_, loss)| (low.min(*loss), high.max(*loss)));
        let steps = points.last().map_or(1.0, |(step, _)| step.max(1.0));
        let margin = (0.05 * (high - low)).max(1e-3 * high.abs()).max(1e-6);

        let area = BitMapBackend::with_buffer(pixels, SIZE).into_drawing_area();
        area.fill(&WHITE)?;
        let mut chart = ChartBuilder::on(&area)
            .caption(format!("training {}", self.key), (FONT, 22))
            .margin(15)
            .x_label_area_size(45)
            .y_label_area_size(70)
            .build_cartesian_2d(0.0..1.02 * steps, low - margin..high + margin)?;
        (chart.configure_mesh().max_light_lines(0).label_style((FONT, 15)).x_desc("step").y_desc(&self.key))
            .x_labels(steps.min(8.0) as usize + 1)
            .x_label_formatter(&|step| format!("{step:.0}"))
            .draw()?;
        for (label, style, line) in [
            ("original", INK.mix(0.4).stroke_width(1), points.clone()),
            ("smoothed", INK.stroke_width(2), smoothed.collect()),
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
