//! What the caller and the system hand us: settings, control lines and logs.

use config_translator::policy::Policy;
use config_translator::seatbelt::{self, Run};
use config_translator::settings::{Addition, Settings, amend};
use srt_protocol::control;
use srt_protocol::events::read::read_events;
use srt_protocol::events::{Event, Summary};
use srt_sandbox::control::control_fd;
use srt_sandbox::logs::seatbelt::Denial;

use super::{assert_one_line, nowhere, two_parts};

/// Settings read back as they were written or amended, and a refusal is one line with its source.
pub fn settings(bytes: &[u8]) {
    let settings = match Settings::parse(bytes, "input") {
        Ok(settings) => settings,
        Err(error) => return assert_one_line(&error.to_string(), "input:"),
    };
    let written = serde_json::to_vec(&settings).unwrap();
    assert_eq!(Settings::parse(&written, "written").unwrap(), settings);
    translate(&settings.clone().expanded());

    let additions = ["/one", "/two"].map(|path| Addition::Write(path.into()));
    let amended = amend(bytes, "input", &additions).unwrap();
    let amended = Settings::parse(amended.as_bytes(), "amended").unwrap();
    assert_eq!(amended.network, settings.network);
    let files = amended.filesystem.unwrap();
    let before = settings.filesystem.unwrap_or_default();
    assert_eq!(files.allow_write.len(), before.allow_write.len() + 2);
    assert!(files.allow_write.ends_with(&["/one".into(), "/two".into()]));
}

/// Whatever the settings hold, a Seatbelt profile has it only inside strings.
fn translate(settings: &Settings) {
    let policy = match Policy::new(std::slice::from_ref(settings), &nowhere()) {
        Ok(policy) => policy,
        Err(error) => return assert_one_line(&error.to_string(), error.key),
    };
    let run = Run {
        tag: "tag".to_owned(),
        proxy_port: 1,
        folder: "/nowhere/run".into(),
        terminals: Vec::new(),
        hidden: Vec::new(),
    };
    let Ok(profile) = seatbelt::profile(settings, &policy.files, &run) else {
        return;
    };
    let text = profile.to_string().replace(r"\\", "").replace("\\\"", "");
    for line in text.lines().filter(|line| !line.starts_with(';')) {
        assert!(line.matches('"').count().is_multiple_of(2), "{line}");
    }
    let syntax: String = text.split('"').step_by(2).collect();
    assert_eq!(syntax.matches('(').count(), syntax.matches(')').count());
}

/// Every line on `--control-fd` is applied or reported, and a message of the control protocol reads
/// back as it was written.
pub fn control(bytes: &[u8]) {
    let mut applied = 0;
    let update = |wanted| {
        let (merged, fixed) = config_translator::settings::merge(&Settings::default(), wanted);
        config_translator::policy::network::NetworkPolicy::new(&[merged])?;
        applied += 1;
        Ok(fixed)
    };
    let mut refused = 0;
    let tell = |text: String| {
        assert_one_line(&text, "input:");
        refused += usize::from(text.ends_with("stay in force"));
    };
    control_fd::follow(bytes, "input", update, tell).unwrap();
    let lines = bytes.split(|byte| *byte == b'\n');
    let lines = lines.filter(|line| !line.trim_ascii().is_empty());
    assert_eq!(applied + refused, lines.count());

    reads_back::<control::Request>(bytes);
    reads_back::<control::Response>(bytes);
}

fn reads_back<T: serde::Serialize + serde::de::DeserializeOwned>(mut bytes: &[u8]) {
    while let Ok(Some(message)) = control::read_message::<T>(&mut bytes) {
        let line = serde_json::to_vec(&message).unwrap();
        assert!(!line.contains(&b'\n'));
        assert!(
            control::read_message::<T>(&mut &line[..])
                .unwrap()
                .is_some()
        );
    }
}

/// Whatever a log holds can be summed up, shown on a terminal, and written as a log again.
pub fn event_log(bytes: &[u8]) {
    let mut summary = Summary::new(2);
    let outcome = read_events(bytes, "input", |event| {
        assert_one_line(&event.to_string(), "");
        let mut again: Event = serde_json::from_str(&event.to_line()).unwrap();
        again.time = event.time;
        assert_eq!(again, event);
        summary.add(event);
        Ok(())
    });
    if let Err(error) = outcome {
        assert_one_line(&error.to_string(), "input:");
    }
}

/// A program's name, a newline and a target: macOS's report of them reads back, and only if the
/// kernel made it about this sandbox.
pub fn denial_log(bytes: &[u8]) {
    let _ = Denial::parse(bytes, "TAG");
    let (program, target) = two_parts(bytes);
    let [program, target] = [program, target].map(String::from_utf8_lossy);
    let message = format!(
        "2 duplicate reports for Sandbox: {program}(7) deny(1) file-read-data {target}\nTAG"
    );
    let read = |process: u32, tag| {
        let line = serde_json::json!({"processID": process, "eventMessage": message});
        Denial::parse(line.to_string().as_bytes(), tag)
    };
    assert_eq!(read(501, "TAG").or(read(0, "OTHER")), None);
    let denial = read(0, "TAG");
    // The format has no quoting, so a name that imitates it can garble its own report.
    assert!(denial.is_some());
    let imitates = |(at, _)| program[..at].ends_with(|c: char| c.is_ascii_digit());
    if !program.match_indices(") deny").any(imitates) {
        let expected = Denial {
            program: program.into_owned(),
            operation: "file-read-data".to_owned(),
            target: target.into_owned(),
            times: 2,
        };
        assert_eq!(denial, Some(expected));
    }
}
