//! Sizes as Kubernetes writes them. Unlike Ceph's, `10G` is decimal here.

use crate::support::limits::{IMAGE_BYTES_MAX, MIB};

/// A quantity of bytes, rounded up to whole MiB. `None` if it is no quantity, is zero, or is more than an image holds.
pub fn mebibytes(text: &str) -> Option<u64> {
    let text = text.strip_prefix('+').unwrap_or(text);
    let (number, suffix) = text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let position = |suffixes: &[&str]| suffixes.iter().position(|known| *known == suffix).map(|index| index as i32);
    let (twos, tens) =
        match (position(&["", "Ki", "Mi", "Gi", "Ti", "Pi", "Ei"]), position(&["m", "", "k", "M", "G", "T", "P", "E"]))
        {
            (Some(power), _) => (10 * power, 0),
            (_, Some(power)) => (0, 3 * (power - 1)),
            _ => (0, suffix.strip_prefix(['e', 'E'])?.parse::<i8>().ok()?.into()),
        };
    let (whole, fraction) = number.split_once('.').unwrap_or((number, ""));
    let tens = tens.checked_sub(fraction.len().try_into().ok()?)?;
    let power = |exponent: i32| 10u128.checked_pow(exponent.max(0).unsigned_abs());
    let bytes = format!("{whole}{fraction}").parse::<u128>().ok()?.checked_mul(1 << twos)?.checked_mul(power(tens)?)?;
    let mebibytes = u64::try_from(bytes.div_ceil(power(-tens)?.checked_mul(MIB.into())?)).ok()?;
    (1..=IMAGE_BYTES_MAX / MIB).contains(&mebibytes).then_some(mebibytes)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn quantities_round_up_to_mebibytes() {
        for (text, expected) in [
            ("10G", 9537),
            ("10Gi", 10240),
            ("1.5Gi", 1536),
            (".5Mi", 1),
            ("1", 1),
            ("1048577", 2),
            ("1e10", 9537),
            ("+1E10", 9537),
            ("10000000000.0", 9537),
            ("1181116006400m", 1127),
            ("1E", 953_674_316_407),
            ("1025Ki", 2),
        ] {
            assert_eq!(mebibytes(text), Some(expected), "{text}");
        }
        for text in ["", "0", "-1Gi", "Gi", "10g", "10GB", "10 Gi", "10K", "1.2.3", "8Ei", "1e99", "1e", "1,5Gi"] {
            assert_eq!(mebibytes(text), None, "{text}");
        }
    }
}
