//! Takes Ceph keys out of what another program has printed.
//!
//! The program may have found a key that we never saw, or a damaged one, so this goes by form and by context.

const MASK: &str = "[key hidden]";
/// Ceph's tools, keyrings and command lines put a key after these, whatever it looks like.
const LABELS: [&str; 8] = ["key=", "key =", "key:", "key '", "key\":", "--key ", "secret=", "val="];
/// A key's first twelve characters hold its type and its date, and nothing secret.
const KEY_LENGTH_MIN: usize = 12;

fn is_base64(byte: &u8) -> bool {
    byte.is_ascii_alphanumeric() || b"+/".contains(byte)
}

/// Whether a key begins here: in base64, the type 1 or 2 as two bytes, and more.
fn starts_key(text: &[u8]) -> bool {
    matches!(text, [b'A', b'Q' | b'g', b'A'..=b'D', ..])
        && text.iter().take(KEY_LENGTH_MIN).take_while(|byte| is_base64(byte)).count() == KEY_LENGTH_MIN
}

fn bare_key_start(text: &str) -> Option<usize> {
    (0..text.len()).find(|at| starts_key(&text.as_bytes()[*at..]))
}

/// Ceph prints what is not base64 as rows such as `00000010  41 51 42 53  |AQBS|`.
fn is_hex_dump(line: &str) -> bool {
    line.split_once("  ").is_some_and(|(offset, _)| offset.len() == 8 && u32::from_str_radix(offset, 16).is_ok())
}

/// Where the first key in a line may begin.
fn key_start(line: &str) -> Option<usize> {
    let lower = line.to_ascii_lowercase();
    let labelled = LABELS.iter().filter_map(|label| Some(lower.find(label)? + label.len()));
    labelled.chain(bare_key_start(line)).chain(is_hex_dump(line).then_some(0)).min()
}

/// The text, with each line cut where a key may begin. A damaged key has no known end.
pub fn redact(text: &str) -> String {
    let cut = |line: &str| key_start(line).map_or_else(|| line.into(), |start| format!("{}{MASK}", &line[..start]));
    text.lines().map(cut).collect::<Vec<_>>().join("\n")
}

/// The text without the words that have a key's form. It is for a parser's message, which does not know Ceph.
pub fn redact_words(text: &str) -> String {
    text.split(' ').map(|word| bare_key_start(word).map_or(word, |_| MASK)).collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn keys_go_and_the_rest_stays() {
        for (text, expected) in [
            ("é AQBSdFhcMZ0ZDRAAkBMBO9zL+SMc/Q2wtEjo4Q== x\nnext", "é [key hidden]\nnext"),
            ("-KAgBSdFhcMZ0ZDSAAkB!BO9", "-K[key hidden]"),
            ("failed to decode key 'not base64'", "failed to decode key '[key hidden]"),
            ("+ rbd --key kBMBO9zL ls", "+ rbd --key [key hidden]"),
            ("00000010  6b 42 4d  |kBM|\n00000013", "[key hidden]\n00000013"),
        ] {
            assert_eq!(redact(text), expected);
        }
        let plain = "mount: /mnt/AQBackup: Required key not available.\n  dmesg(1) may have more information";
        assert_eq!(redact(plain), plain);
    }
}
