//! The `nbd` command.

fn main() {
    rados_nbd::main()
}
