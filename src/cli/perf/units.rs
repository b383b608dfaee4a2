//! Figures as people read them: three significant digits and a unit.

fn scaled(mut value: f64, step: f64, units: &[&str]) -> String {
    let mut units = units.iter().peekable();
    let mut unit = units.next();
    while value >= 999.5 && units.peek().is_some() {
        (value, unit) = (value / step, units.next());
    }
    format!("{} {}", digits(value), unit.unwrap_or(&"")).trim_end().to_owned()
}

pub fn digits(value: f64) -> String {
    let decimals =
        [99.95, 9.995].iter().take_while(|least| value < **least && value != 0.0).count();
    format!("{value:.decimals$}")
}

pub fn rate(each_second: f64) -> String {
    scaled(each_second, 1e3, &["", "k", "M", "G"])
}

pub fn micros(micros: f64) -> String {
    scaled(micros * 1e3, 1e3, &["ns", "µs", "ms", "s"])
}

pub fn bytes(bytes: u64) -> String {
    scaled(bytes as f64, 1024.0, &["B", "KiB", "MiB", "GiB", "TiB"])
}

pub fn percent(share: f64) -> String {
    format!("{:.0}%", share * 100.0)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn rounding_up_moves_to_the_next_unit() {
        assert_eq!([0.0, 999.4, 999.6, 34_560_000.0].map(rate), ["0", "999", "1.00 k", "34.6 M"]);
        assert_eq!(
            [0.08, 14.04, 99.97, 5e6].map(micros),
            ["80.0 ns", "14.0 µs", "100 µs", "5.00 s"]
        );
    }
}
