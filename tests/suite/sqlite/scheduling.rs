//! Running unattended: schedules, `hubcap.toml`, logs, caps, and a process that stays up.

use std::process::Command;
use std::time::Instant;

use crate::conformance::{ITEM, ITEMS, TEA};
use crate::harness::{Net, Run, Running, wait_until};

crate::cases![
    a_printed_cron_line_runs_as_it_stands,
    settings_work_as_notepad_saves_them,
    wrong_settings_are_named,
    the_log_is_rotated,
    caps_hold_only_in_business_hours,
    a_running_node_outlasts_its_hub_and_stops_on_a_signal,
    a_second_word_has_its_section_and_typed_flags_overrule,
    a_running_node_lets_go_of_its_files,
    a_request_stops_a_running_node,
];

fn a_printed_cron_line_runs_as_it_stands(net: &mut Net) {
    let ([a], b) = (net.star(ITEM, TEA, &[]), net.db("b's $HOME 100%"));
    net.install(&b, &[]).expect(0);
    a.sql("DELETE FROM item WHERE id = 2");
    a.sync();
    let print = |flags: &[&str]| {
        b.hubcap("schedule", &[&["--print", "--verify-every", "7d", "--log-file", "b.log"], flags].concat())
    };
    let line = print(&["--every", "15m", "--with", "cron"]).expect(0).says("--verify-every 7d").out;
    let command = line.strip_prefix("*/15 * * * * ").unwrap();
    assert_eq!(command.matches('%').count(), command.matches("\\%").count());
    let mut shell = Command::new("sh");
    shell.args(["-c", &command.replace("\\%", "%")]).current_dir("/");
    assert_eq!((Run::of(shell).expect(0).out, b.rows(ITEMS)), (String::new(), "1,tea,3,10".into()));
    assert!(std::fs::read_to_string(net.path("b.log")).unwrap().contains("applied 1 session"));
    print(&["--every", "45m", "--with", "cron"]).expect(2).says("divides an hour");
    print(&["--every", "10s"]).expect(2).says("hubcap run");
    print(&["--every", "45m", "--with", "systemd"])
        .expect(0)
        .says("b's $$HOME 100%%.db\"")
        .says("OnUnitActiveSec=45min");
    print(&["--every", "2h", "--with", "task-scheduler"]).expect(0).says("<Interval>PT120M</Interval>");
    print(&["--hub", "postgres://u:secret@localhost/hub"]).expect(1).says("keeps no password");
}

fn settings_work_as_notepad_saves_them(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    let text = "\u{feff}# Shop\r\nQuiet = true\r\nnode = 'a'\r\n\r\n[Sync]\r\nlog_file = 'журнал.log' \r\nmax-rows = 5\r\n[status]\r\njson = true";
    std::fs::create_dir(net.path("etc")).unwrap();
    for (nth, bytes) in
        [text.as_bytes().to_vec(), text.encode_utf16().flat_map(u16::to_le_bytes).collect()].iter().enumerate()
    {
        std::fs::write(net.path("etc/shop.toml"), bytes).unwrap();
        assert_eq!(a.hubcap("sync", &["--config", "etc/shop.toml"]).expect(0).out, "");
        assert_eq!(std::fs::read_to_string(net.path("etc/журнал.log")).unwrap().lines().count(), nth + 1);
    }
    std::fs::rename(net.path("etc/shop.toml"), net.path("hubcap.toml")).unwrap();
    assert_eq!(a.hubcap("status", &[]).json()["node"], "a");
    a.hubcap("status", &["--prometheus"]).expect(0).says("hubcap_hub_reachable 1");
    a.hubcap("sync", &["--log-file", "typed.log"]).expect(0);
    assert!(std::fs::exists(net.path("typed.log")).unwrap() && !std::fs::exists(net.path("журнал.log")).unwrap());
    a.hubcap("schedule", &["--print", "--with", "cron"])
        .expect(0)
        .says(&format!("--config {}", net.path("hubcap.toml")));
}

fn wrong_settings_are_named(net: &mut Net) {
    let [a] = net.star(ITEM, TEA, &[]);
    for (text, words) in [
        ("quite = true", "unknown key quite"),
        ("[status]\nquiet = true", "unknown key quiet in [status]"),
        ("[snyc]", "unknown section [snyc]"),
        ("quiet = 'yes'", "true or false"),
        ("max-rows = 0", "--max-rows"),
        ("log-file = \"C:\\new\\today.log\"", "single quotes"),
        ("log-file = \"C:\\shop.log\"", "single quotes"),
        ("max_rows = 1\nmax-rows = 2", "set twice"),
        ("log-file = '~/shop.log'", "write the path out"),
        ("\nhub = postgres://u:secret@localhost/hub", "line 2"),
        ("business-hours = 'Mon-Fri 9-5'", "24-hour clock"),
        ("[tables.paws]", "unknown section [tables.paws]"),
        ("[tables.pause]\nfour = '2h'", "`hubcap help tables pause`"),
    ] {
        std::fs::write(net.path("hubcap.toml"), text).unwrap();
        assert!(!a.hubcap("sync", &[]).expect(2).says(words).err.contains("secret"));
    }
    std::fs::write(net.path("hubcap.toml"), "[sync]\nmax-rows = 0").unwrap();
    a.hubcap("schedule", &["--print"]).expect(1).says("its syncs would fail");
}

fn the_log_is_rotated(net: &mut Net) {
    let missing = net.db(&"x".repeat(200));
    (0..30).for_each(|_| {
        _ = missing.hubcap("sync", &["--quiet", "--log-file", "logs/sync.log", "--log-size", "1kB"]).expect(1)
    });
    let sizes: Vec<_> =
        std::fs::read_dir(net.path("logs")).unwrap().map(|file| file.unwrap().metadata().unwrap().len()).collect();
    assert!(sizes.len() == 6 && sizes.iter().all(|size| *size < 1500), "{sizes:?}");
}

fn caps_hold_only_in_business_hours(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    for first in [10, 20, 30, 40, 50] {
        a.sql(&format!("INSERT INTO item (id) VALUES ({first}), ({first} + 1)"));
        a.sync();
    }
    let closed = (chrono::Local::now() + chrono::Days::new(3)).format("%a 00:00-24:00").to_string();
    for (hours, cap, rows) in [("0-24", "5", 6), ("0-24", "1", 8), (&closed, "1", 12)] {
        b.hubcap("sync", &["--business-hours", hours, "--max-rows", cap]).expect(0);
        assert_eq!(b.number("SELECT COUNT(*) FROM item"), rows);
    }
    a.sql("UPDATE item SET name = randomblob(100000) WHERE id = 1");
    let began = Instant::now();
    a.hubcap("sync", &["--business-hours", "0-24", "--max-bandwidth", "100kB"]).expect(0);
    assert!(began.elapsed().as_secs() >= 1, "the cap is a least time, however fast the machine");
    b.hubcap("sync", &["--business-hours", "weekdays"]).expect(2).says("Mon-Fri 07:00-19:00");
}

fn a_running_node_outlasts_its_hub_and_stops_on_a_signal(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    net.db("none").hubcap("run", &[]).expect(1).says("no such file");
    let away = net.path("away.db");
    std::fs::rename(&net.hub.address, &away).unwrap();
    let mut running = Running::start(&a, &["--log-file", "a.log"]);
    let log = || std::fs::read_to_string(net.path("a.log")).unwrap_or_default();
    wait_until(|| log().contains("no such file"));
    a.sql("DELETE FROM item WHERE id = 1");
    wait_until(|| log().contains("packed 1 session"));
    std::fs::rename(&away, &net.hub.address).unwrap();
    wait_until(|| log().contains("uploaded 1 session"));
    b.sync();
    assert_eq!((b.rows(ITEMS), log().matches("no such file").count()), ("2,jam,5,20".into(), 1));
    assert!(Command::new("sh").args(["-c", &format!("kill {}", running.0.id())]).status().unwrap().success());
    assert!(running.exit_code() == Some(0) && log().ends_with("stopped\n"), "{}", log());
}

fn a_second_word_has_its_section_and_typed_flags_overrule(net: &mut Net) {
    let [a, _] = net.star(ITEM, TEA, &[]);
    let text = "for = 'a snapshot'\n[tables.pause]\nforever = true\n[query]\nall = true\nwait = '0s'";
    std::fs::write(net.path("hubcap.toml"), text).unwrap();
    let pause = |flags: &[&str]| {
        a.hubcap("tables", &[&["pause", "item"], flags].concat()).expect(0);
        a.hubcap("tables", &[]).out
    };
    assert_eq!([pause(&[]), pause(&["--for", "2h"])].map(|listing| listing.contains("until 2")), [false, true]);
    a.hubcap("query", &["--node", "b", "low"]).expect(3).says("b");
    a.hubcap("query", &["low"]).expect(3);
}

fn a_running_node_lets_go_of_its_files(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    a.sql("PRAGMA journal_mode = WAL");
    let _running = Running::start(&a, &["--max-interval", "100ms", "--heartbeat", "1h"]);
    for price in ["7", "8"] {
        b.sql(&format!("UPDATE item SET price = {price}"));
        b.sync();
        wait_until(|| a.rows("SELECT DISTINCT price FROM item") == price);
        a.disconnect();
        wait_until(|| !std::fs::exists(net.path("a.db-wal")).unwrap());
        // By then both files are old enough for their times to count.
        std::thread::sleep(std::time::Duration::from_millis(2300));
        std::fs::copy(&net.hub.address, net.path("new.db")).unwrap();
        std::fs::rename(net.path("new.db"), &net.hub.address).unwrap();
    }
}

fn a_request_stops_a_running_node(net: &mut Net) {
    let [a, b] = net.star(ITEM, TEA, &[]);
    let mut running = Running::start(&b, &[]);
    a.hubcap("request", &["--node", "b", "stop", "--wait", "1m"]).expect(0).says("b: stopped");
    assert_eq!(running.exit_code(), Some(0));
}
