//! Man pages and shell completions, made from the declarations in `args`.

use std::path::Path;

use clap::{Command, CommandFactory};
use clap_complete::Shell;
use clap_mangen::Man;

use crate::cli::args::Cli;
use crate::support::error::{Context, Result};

pub fn completions(shell: Shell) -> String {
    // The generator would offer the hidden commands too.
    let root = Cli::command();
    let mut shown = Command::new("nbd")
        .version(env!("CARGO_PKG_VERSION"))
        .disable_version_flag(true)
        .args(root.get_arguments().cloned());
    shown = shown.subcommands(root.get_subcommands().filter(|command| !command.is_hide_set()).cloned());
    let mut text = Vec::new();
    clap_complete::generate(shell, &mut shown, "nbd", &mut text);
    String::from_utf8_lossy(&text).into()
}

/// Writes `nbd.8`, and a page for each command.
pub fn pages(folder: &Path) -> Result<()> {
    let mut root = Cli::command().disable_help_subcommand(true);
    root.build();
    for command in root.get_subcommands().filter(|command| !command.is_hide_set()).chain([&root]) {
        let page = Man::new(command.clone()).section("8").source(concat!("nbd ", env!("CARGO_PKG_VERSION")));
        page.generate_to(folder).context(|| folder.display())?;
    }
    Ok(())
}
