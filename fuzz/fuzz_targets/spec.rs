//! Parses the input as a SPEC, and as a size. A SPEC that is accepted must print as one that means the same.

#![no_main]

use rados_nbd::internals::{Spec, parse_size};

libfuzzer_sys::fuzz_target!(|text: &str| {
    if let Ok(spec) = text.parse::<Spec>() {
        assert!(!spec.image.is_empty() && !spec.image.contains(['/', '@']));
        assert_eq!(spec.to_string().parse::<Spec>().unwrap(), spec);
    }
    if let Ok(bytes) = parse_size(text, 1) {
        assert_eq!(parse_size(&format!("{bytes}B"), 1 << 20).unwrap(), bytes);
    }
});
