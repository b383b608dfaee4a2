//! Line plots as SVG. They hold no text but ours, so the page can take them unescaped.

use anyhow::Result;
use plotters::prelude::*;

const SIZE: (u32, u32) = (540, 310);
const INK: RGBColor = RGBColor(0x52, 0x5c, 0x69);
const GRID: RGBColor = RGBColor(0xe3, 0xe6, 0xea);

/// Okabe and Ito's colours, which stay distinct for colour-blind readers.
pub fn colour(broker: usize) -> [u8; 3] {
    let palette: [u32; 7] = [0x0072b2, 0xd55e00, 0x009e73, 0xcc79a7, 0xe69f00, 0x56b4e9, 0x000000];
    let [_, red, green, blue] = palette[broker % palette.len()].to_be_bytes();
    [red, green, blue]
}

pub struct Line {
    pub broker: usize,
    pub is_dashed: bool,
    pub points: Vec<(f64, f64)>,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Scale {
    /// From zero.
    Linear,
    /// From zero, with ticks at whole numbers only.
    Whole,
    Logarithmic,
}

pub struct Axis {
    pub title: &'static str,
    pub scale: Scale,
    pub label: fn(f64) -> String,
}

impl Axis {
    fn place(&self, value: f64) -> f64 {
        if self.scale == Scale::Logarithmic { value.log10() } else { value }
    }

    fn label_at(&self, place: f64) -> String {
        let value = if self.scale == Scale::Logarithmic { 10f64.powf(place) } else { place };
        let label = (self.label)(value);
        // A tick reads better as "1 M" than as "1.00 M".
        let (number, unit) = label.split_at(label.find(' ').unwrap_or(label.len()));
        number.parse::<f64>().map_or_else(|_| label.clone(), |number| format!("{number}{unit}"))
    }

    /// The range that holds these places, and the most ticks to put on it.
    fn span(&self, places: impl Iterator<Item = f64> + Clone) -> (std::ops::Range<f64>, usize) {
        let (low, high) =
            (places.clone().fold(f64::MAX, f64::min), places.fold(f64::MIN, f64::max));
        let (low, high) = match self.scale {
            Scale::Linear => return (0.0..(high * 1.05).max(f64::EPSILON), 7),
            Scale::Whole => (0.0, high.ceil().max(1.0)),
            Scale::Logarithmic => (low.floor(), high.ceil().max(low.floor() + 1.0)),
        };
        (low..high, ((high - low) as usize + 1).min(9))
    }
}

/// `None` if there is nothing to draw.
pub fn draw(x: &Axis, y: &Axis, mut lines: Vec<Line>) -> Result<Option<String>> {
    for Line { points, .. } in &mut lines {
        points.iter_mut().for_each(|point| *point = (x.place(point.0), y.place(point.1)));
        points.retain(|(x, y)| x.is_finite() && y.is_finite());
    }
    if lines.iter().all(|line| line.points.len() < 2) {
        return Ok(None);
    }
    let points = lines.iter().flat_map(|line| &line.points);
    let (x_range, x_ticks) = x.span(points.clone().map(|point| point.0));
    let (y_range, y_ticks) = y.span(points.map(|point| point.1));

    let mut svg = String::new();
    let area = SVGBackend::with_string(&mut svg, SIZE).into_drawing_area();
    let mut chart = (ChartBuilder::on(&area).margin_top(12).margin_right(32))
        .x_label_area_size(46)
        .y_label_area_size(76)
        .build_cartesian_2d(x_range, y_range)?;
    (chart.configure_mesh().max_light_lines(0).bold_line_style(GRID).axis_style(GRID))
        .label_style(("sans-serif", 15).into_font().color(&INK))
        .x_desc(x.title)
        .y_desc(y.title)
        .x_labels(x_ticks)
        .y_labels(y_ticks)
        .x_label_formatter(&|place| x.label_at(*place))
        .y_label_formatter(&|place| y.label_at(*place))
        .draw()?;
    for Line { broker, is_dashed, points } in lines {
        let [red, green, blue] = colour(broker);
        let pen = RGBColor(red, green, blue).stroke_width(2);
        if is_dashed {
            chart.draw_series(DashedLineSeries::new(points, 4, 4, pen))?;
        } else {
            let dot = if points.len() <= 20 { 3 } else { 0 };
            chart.draw_series(LineSeries::new(points, pen.filled()).point_size(dot))?;
        }
    }
    area.present()?;
    drop((chart, area));
    Ok(Some(svg))
}
