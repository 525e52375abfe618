//! The picture that `bench` draws.

use plotters::prelude::*;

use crate::bench::{Measurement, Path};
use crate::support::error::{Error, Kind, Result};

/// One colour for each path. Readers who are colour-blind can tell them apart.
const COLOURS: [RGBColor; 5] = [
    RGBColor(110, 110, 110),
    RGBColor(230, 159, 0),
    RGBColor(0, 158, 115),
    RGBColor(0, 114, 178),
    RGBColor(213, 94, 0),
];
/// The axis runs to the percentile with this many nines, and gives each nine the same width.
const NINES: u32 = 4;
const POINTS_PER_NINE: u32 = 40;

/// Latency over percentile, as SVG.
pub fn latencies(title: &str, paths: &[(Path, Measurement)]) -> Result<String> {
    let mut svg = String::new();
    let drawn = draw(&SVGBackend::with_string(&mut svg, (900, 500)).into_drawing_area(), title, paths);
    drawn.map_err(|error| Error::new(Kind::Io, format_args!("cannot draw the plot: {error}"))).map(|()| svg)
}

fn quantile(nines: f64) -> f64 {
    1.0 - 10f64.powf(-nines)
}

fn draw(
    area: &DrawingArea<SVGBackend, plotters::coord::Shift>,
    title: &str,
    paths: &[(Path, Measurement)],
) -> Result<(), DrawingAreaErrorKind<std::io::Error>> {
    let micros =
        |measured: &Measurement, nines: f64| measured.latencies.value_at_quantile(quantile(nines)) as f64 / 1e3;
    let at = |nines: u32| paths.iter().map(move |(_, measured)| micros(measured, nines.into()));
    let (least, most) = (at(0).fold(f64::MAX, f64::min).max(0.01), at(NINES).fold(1.0, f64::max));
    area.fill(&WHITE)?;
    let mut chart = ChartBuilder::on(area)
        .caption(title, ("sans-serif", 20))
        .margin(24)
        .x_label_area_size(44)
        .y_label_area_size(72)
        .build_cartesian_2d(0.0..f64::from(NINES), (least / 2.0..most * 2.0).log_scale())?;
    chart
        .configure_mesh()
        .light_line_style(TRANSPARENT)
        .label_style(("sans-serif", 16))
        .x_labels(NINES as usize + 1)
        .x_label_formatter(&|nines| format!("{}%", (quantile(*nines) * 1e4).round() / 1e2))
        .y_label_formatter(&|micros| format!("{:?}", std::time::Duration::from_secs_f64(micros / 1e6)))
        .x_desc("requests that were at least this fast")
        .draw()?;
    for (path, measured) in paths {
        let style = COLOURS[*path as usize].stroke_width(2);
        let points = (0..=NINES * POINTS_PER_NINE).map(|step| f64::from(step) / f64::from(POINTS_PER_NINE));
        chart
            .draw_series(LineSeries::new(points.map(|nines| (nines, micros(measured, nines))), style))?
            .label(path.name())
            .legend(move |(x, y)| PathElement::new([(x, y), (x + 20, y)], style));
    }
    chart
        .configure_series_labels()
        .label_font(("sans-serif", 16))
        .background_style(WHITE)
        .position(SeriesLabelPosition::LowerRight)
        .draw()?;
    area.present()
}
