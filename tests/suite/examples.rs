//! The demo and the walk-throughs run as written.

use std::path::Path;
use std::process::Command;

use crate::harness::{Net, Run, command};

crate::cases![
    the_demo_leaves_shops_to_play_with,
    two_shops,
    accounting,
    the_operations_page_runs_as_written,
    the_chains_page_runs_as_written
];

fn the_demo_leaves_shops_to_play_with(net: &mut Net) {
    let run = |arguments: &[&str]| Run::of(command(net.dir.path(), arguments));
    run(&["demo"]).expect(0).says("Green tea").says("1 conflict");
    run(&["sync", "hubcap-demo/shop2.db"]).expect(0).says("nothing to do");
    run(&["demo"]).expect(0).says("hubcap-demo-2");
    run(&["demo", "hubcap-demo"]).expect(1).says("name another folder");
}

pub fn example(net: &Net, name: &str) -> Command {
    with_binary(net, Command::new(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../examples").join(name)))
}

fn with_binary(net: &Net, mut script: Command) -> Command {
    let binaries = Path::new(env!("CARGO_BIN_EXE_hubcap")).parent().unwrap().to_owned();
    let path =
        std::env::join_paths([binaries].into_iter().chain(std::env::split_paths(&std::env::var_os("PATH").unwrap())));

    script.env("PATH", path.unwrap()).env("TMPDIR", net.dir.path());
    script
}

fn two_shops(net: &mut Net) {
    Run::of(example(net, "two-shops.sh"))
        .expect(0)
        .says("north: Tea|3.75|3\nsouth: Tea|3.75|3")
        .says("north: Coffee|4.25|18\nsouth: Coffee|4.25|18");
}

fn accounting(net: &mut Net) {
    let run = Run::of(example(net, "accounting.sh"))
        .expect(0)
        .says("north has 6 in stock; documents: typo, sale\nsouth has 6 in stock; documents: typo, sale");
    run.says("north has 3 in stock; documents: corrected, sale\nsouth has 3 in stock; documents: corrected, sale");
}

fn run_page(net: &Net, name: &str) -> Run {
    Run::of(command(net.dir.path(), &["demo", "."])).expect(0);
    run_recipes(net, name)
}

pub fn run_recipes(net: &Net, name: &str) -> Run {
    let page = std::fs::read_to_string(Path::new(env!("CARGO_MANIFEST_DIR")).join("../../docs").join(name)).unwrap();
    let recipes: String = page.split("```sh\n").skip(1).map(|block| block.split_once("```").unwrap().0).collect();
    let mut shell = with_binary(net, Command::new("sh"));
    shell.args(["-exc", &recipes]).current_dir(net.dir.path());
    Run::of(shell).expect(0)
}

fn the_operations_page_runs_as_written(net: &mut Net) {
    run_page(net, "operations.md").says("shop2: equal in 2 tables").says("shop2 product update 1");
}

fn the_chains_page_runs_as_written(net: &mut Net) {
    run_page(net, "chains.md").says("done|paused product").says("\"Green tea\",");
}
