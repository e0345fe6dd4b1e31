//! The `resources` section, and its sizes and durations.

use std::fmt;
use std::time::Duration;

use schemars::JsonSchema;
use serde::de::{self, Unexpected, Visitor};
use serde::{Deserialize, Deserializer, Serialize, Serializer};

use super::is_default;

/// Limits on the command and everything that it starts, taken together.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct Resources {
    /// Memory in bytes, or with K, M, G or T as powers of 1024: "512M".
    #[serde(
        skip_serializing_if = "is_default",
        serialize_with = "write_size",
        deserialize_with = "read_size"
    )]
    #[schemars(with = "Option<Amount>")]
    pub memory: Option<u64>,
    /// Linux: room in TMPDIR and /dev/shm together, written as for `memory`. The default is "4G",
    /// or half of the memory if that is less.
    #[serde(
        skip_serializing_if = "is_default",
        serialize_with = "write_size",
        deserialize_with = "read_size"
    )]
    #[schemars(with = "Option<Amount>")]
    pub temp_size: Option<u64>,
    /// Processor time, in processors: 0.5 or 2.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 0.01))]
    pub cpus: Option<f64>,
    /// Processes and threads.
    #[serde(skip_serializing_if = "is_default")]
    #[schemars(range(min = 1))]
    pub pids: Option<u32>,
    /// Time until the command is ended with status 124: seconds, or with ms, s, m, h or d: "30s".
    #[serde(
        skip_serializing_if = "is_default",
        serialize_with = "write_duration",
        deserialize_with = "read_duration"
    )]
    #[schemars(with = "Option<Amount>")]
    pub timeout: Option<Duration>,
}

/// Past either, a workspace's oldest runs are forgotten.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize, JsonSchema)]
#[serde(default, deny_unknown_fields, rename_all = "camelCase")]
pub struct HistoryBounds {
    /// Paths whose changes are not recorded, and so are never undone.
    #[serde(skip_serializing_if = "is_default")]
    pub exclude: Vec<super::PathEntry>,
    /// Written as for `resources.memory`. The default is "2G".
    #[serde(
        skip_serializing_if = "is_default",
        serialize_with = "write_size",
        deserialize_with = "read_size"
    )]
    #[schemars(with = "Option<Amount>")]
    pub max_size: Option<u64>,
    /// Written as for `resources.timeout`. The default is "30d".
    #[serde(
        skip_serializing_if = "is_default",
        serialize_with = "write_duration",
        deserialize_with = "read_duration"
    )]
    #[schemars(with = "Option<Amount>")]
    pub max_age: Option<Duration>,
}

/// A number, or a number with a unit.
#[derive(JsonSchema)]
#[schemars(extend("type" = ["string", "number"]))]
pub(super) struct Amount;

/// A kind of amount, counted in its smallest unit.
#[derive(Clone, Copy)]
struct Scale {
    expecting: &'static str,
    /// What a number without a unit counts.
    bare: u64,
    /// Each unit's spellings and its size, largest first.
    units: &'static [(&'static [&'static str], u64)],
}

const BYTES: Scale = Scale {
    expecting: r#"a size above zero, such as "512M" or "2G""#,
    bare: 1,
    units: &[
        (&["T", "TB", "Ti", "TiB"], 1 << 40),
        (&["G", "GB", "Gi", "GiB"], 1 << 30),
        (&["M", "MB", "Mi", "MiB"], 1 << 20),
        (&["K", "KB", "Ki", "KiB"], 1 << 10),
        (&["B"], 1),
    ],
};

const MILLISECONDS: Scale = Scale {
    expecting: r#"a time above zero, such as "30s" or "1h30m""#,
    bare: 1000,
    units: &[
        (&["d"], 86_400_000),
        (&["h"], 3_600_000),
        (&["m", "min"], 60_000),
        (&["s", "sec"], 1000),
        (&["ms"], 1),
    ],
};

impl Scale {
    /// Sums terms such as `1h30m` or `1.5G`. The sum fits an `i64`, as the kernel's limits must.
    fn read(self, text: &str) -> Option<u64> {
        let mut rest = text.trim();
        if let Some(amount) = times(rest, self.bare) {
            return in_range(amount);
        }
        let mut sum = 0u128;
        while !rest.is_empty() {
            let (number, tail) = rest.split_at(rest.find(|c: char| c.is_ascii_alphabetic())?);
            let end = tail.find(|c: char| !c.is_ascii_alphabetic());
            let (unit, tail) = tail.split_at(end.unwrap_or(tail.len()));
            let named = |names: &[&str]| names.iter().any(|name| name.eq_ignore_ascii_case(unit));
            let (_, size) = self.units.iter().find(|(names, _)| named(names))?;
            sum = sum.checked_add(times(number.trim(), *size)?)?;
            rest = tail;
        }
        in_range(sum)
    }

    fn write(self, amount: u64) -> String {
        let mut units = self.units.iter();
        match units.find(|(_, size)| amount.is_multiple_of(*size)) {
            Some((names, size)) => format!("{}{}", amount / size, names[0]),
            None => amount.to_string(),
        }
    }
}

/// A decimal number times `size`, without the rounding of floating point.
fn times(number: &str, size: u64) -> Option<u128> {
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let digits: u128 = format!("{whole}{fraction}").parse().ok()?;
    let divisor = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    Some(digits.checked_mul(size.into())? / divisor)
}

fn in_range(amount: u128) -> Option<u64> {
    let amount = i64::try_from(amount).ok().filter(|amount| *amount > 0)?;
    Some(amount.unsigned_abs())
}

impl Visitor<'_> for Scale {
    type Value = Option<u64>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.expecting)
    }

    fn visit_u64<E: de::Error>(self, number: u64) -> Result<Self::Value, E> {
        let wrong = || E::invalid_value(Unexpected::Unsigned(number), &self);
        self.read(&number.to_string()).map(Some).ok_or_else(wrong)
    }

    fn visit_f64<E: de::Error>(self, number: f64) -> Result<Self::Value, E> {
        let wrong = || E::invalid_value(Unexpected::Float(number), &self);
        self.read(&number.to_string()).map(Some).ok_or_else(wrong)
    }

    fn visit_str<E: de::Error>(self, text: &str) -> Result<Self::Value, E> {
        let wrong = || E::invalid_value(Unexpected::Str(text), &self);
        self.read(text).map(Some).ok_or_else(wrong)
    }
}

fn read_size<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Option<u64>, D::Error> {
    deserializer.deserialize_any(BYTES)
}

fn write_size<S: Serializer>(bytes: &Option<u64>, serializer: S) -> Result<S::Ok, S::Error> {
    bytes.map(|bytes| BYTES.write(bytes)).serialize(serializer)
}

pub(super) fn read_duration<'de, D: Deserializer<'de>>(
    deserializer: D,
) -> Result<Option<Duration>, D::Error> {
    let milliseconds = deserializer.deserialize_any(MILLISECONDS)?;
    Ok(milliseconds.map(Duration::from_millis))
}

pub(super) fn write_duration<S: Serializer>(
    time: &Option<Duration>,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    let milliseconds = time.map(|time| u64::try_from(time.as_millis()).unwrap_or(u64::MAX));
    let text = milliseconds.map(|amount| MILLISECONDS.write(amount));
    text.serialize(serializer)
}

/// A time as the settings write it, for a command line.
pub fn parse_duration(text: &str) -> Result<Duration, String> {
    let read = read_duration(de::value::StrDeserializer::<de::value::Error>::new(text));
    read.map_err(|error| error.to_string())?
        .ok_or_else(|| "it is empty".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn sizes_are_read_in_the_spellings_of_docker_systemd_and_kubernetes() {
        for text in ["512M", "512m", "512Mi", "512 MiB", "0.5G", "536870912"] {
            assert_eq!(BYTES.read(text), Some(512 << 20), "{text}");
        }
    }

    #[test]
    fn times_add_up_and_a_bare_number_counts_seconds() {
        assert_eq!(MILLISECONDS.read("1h30m"), Some(5_400_000));
        assert_eq!(MILLISECONDS.read("1m 500ms"), Some(60_500));
        assert_eq!(MILLISECONDS.read("2.5"), Some(2500));
    }

    #[test]
    fn zero_negative_huge_and_unknown_amounts_are_refused() {
        for text in ["", "0", "0M", "-1M", "M", "1X", "1M2", "9999999999T", "é"] {
            assert_eq!(BYTES.read(text), None, "{text}");
        }
    }

    #[test]
    fn amounts_are_written_in_their_largest_whole_unit() {
        assert_eq!(BYTES.write(1536 << 20), "1536M");
        assert_eq!(MILLISECONDS.write(90_000), "90s");
    }
}
