//! Kernels that lack a feature, played by a seccomp filter that takes it away.

use integration::{Outcome, Run, Scene, each_user};
use serde_json::json;

fn under(scene: &Scene, condition: &str, script: &str) -> Outcome {
    scene
        .command("probe")
        .args(["under", condition, "srt", "-s"])
        .arg(&scene.settings)
        .args(["sh", "-ec", script])
        .run()
}

#[test]
fn a_call_that_a_signal_interrupts_takes_effect_once() {
    each_user(|scene| {
        // The kernel repeats each call that the timer interrupts. No call could end between the ticks
        // of a timer that is too fast for the machine, so a slow one gets 1,000 ticks at its own pace.
        // About one signal in 250 has the kernel drop an answer that it has accepted, which no listener
        // can know. A guard that kept no results would be wrong at least once in ten.
        let storm = "import os, signal, time
first, wrong, ticks = os.dup(0), [], []
def cycle(n):
    for call in [lambda: os.mkdir(f'd{n}'), lambda: os.close(os.open(f'f{n}', os.O_CREAT | os.O_EXCL | os.O_WRONLY)), lambda: os.rename(f'f{n}', f'd{n}/f'), lambda: os.unlink(f'd{n}/f'), lambda: os.rmdir(f'd{n}')]:
        try: call()
        except OSError as error: wrong.append(error)
began = time.monotonic()
for n in range(50): cycle(n)
period = max(1e-3, (time.monotonic() - began) / 100)
signal.signal(signal.SIGALRM, lambda *_: ticks.append(1)); signal.siginterrupt(signal.SIGALRM, False); signal.setitimer(0, period, period)
for n in range(3000):
    cycle(n)
    if len(ticks) >= 1000 and time.monotonic() - began > 20: break
signal.setitimer(0, 0); wrong += ['leak'] * (os.dup(0) - first - 1)
print('once' if len(ticks) > 50 * len(wrong) else (len(ticks), wrong))";
        scene.write("../storm.py", storm);
        assert_eq!(
            under(scene, "no-killable-wait", "python3 ../storm.py; ls").ok(),
            "once"
        );
        under(scene, "no-killable-wait", "touch .bashrc").fails();
    });
}

#[test]
fn without_landlock_the_guard_still_judges_each_write() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "enableWeakerNestedSandbox": true}));
        let work = "git init -q; echo a > a; git add a; git commit -qm one; echo b > $TMPDIR/b; echo c > /dev/null; echo name > /proc/self/comm
            flock a true; script -qec 'echo d > /dev/tty' /dev/null; echo e > /dev/stdout | cat";
        assert_eq!(under(scene, "no-landlock", work).ok(), "d\r\ne");
        for act in [
            "touch .bashrc",
            "git config core.pager x",
            "echo 1 > /proc/1/oom_score_adj",
            "exec 3<> /proc/1/mem",
            "touch ~/a",
        ] {
            under(scene, "no-landlock", act).fails();
        }
        scene
            .outside("touch .bashrc ~/a; git config core.pager x")
            .ok();
    });
}

#[test]
fn a_kernel_too_old_for_every_mode_is_named_as_the_cause() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."]}, "enableWeakerNestedSandbox": true}));
        let (old, newer) = ("no-landlock,no-setattr", "no-landlock");
        let doctor =
            |condition| scene.outside(&format!("probe under {condition} srt-runtime doctor"));
        let report = doctor(old);
        let advice = &report.exits(1).stdout;
        assert!(
            advice.contains("fix: use Linux 5.14") && !advice.contains("enableWeaker"),
            "{advice}"
        );
        doctor(newer).prints("enableWeaker");

        under(scene, old, "touch ran")
            .exits(125)
            .says("use Linux 5.14");
        let run = "srt-runtime --root ../state run ../box";
        scene
            .outside("srt-runtime bundle -s ../settings.json -o ../box -- touch ran")
            .ok();
        scene
            .outside(&format!("probe under no-setattr {run}"))
            .says("use Linux 5.14");
        assert!(!scene.has("ran"));
        scene.outside(run).ok();
        assert!(scene.has("ran"));
        under(scene, newer, "rm ran").ok();
    });
}
