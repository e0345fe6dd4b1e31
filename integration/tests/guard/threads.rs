//! The guard's threads, and the calls that overlap on them.

use integration::{Scene, each_user};
use serde_json::json;

/// `load` has the guard start its threads. `race` runs each act in a loop, on a thread of its own.
const PRELUDE: &str = r#"
import os, threading, time
def threads(): return len(os.listdir('/proc/1/task'))
def race(rounds, *acts):
    def loop(act):
        for n in range(rounds):
            try: act(n)
            except OSError: pass
    all = [threading.Thread(target=loop, args=[act]) for act in acts]
    for one in all: one.start()
    for one in all: one.join()
def churn(name): return lambda n: (os.mkdir(name), os.rmdir(name))
def load():
    for _ in range(100):
        race(300, churn('one'), churn('two'), churn('three'))
        if threads() > 1: return
    raise SystemExit('no threads')
"#;

fn python(scene: &Scene, script: &str) -> String {
    scene.write("../race.py", format!("{PRELUDE}{script}"));
    scene.inside("python3 ../race.py").ok().to_owned()
}

fn each_user_with_cores(test: impl Fn(&Scene)) {
    if integration::require(
        std::thread::available_parallelism().unwrap().get() > 1
            && rustix::process::getrlimit(rustix::process::Resource::Nofile)
                .maximum
                .is_none_or(|count| count >= 16_384),
        "two processors and 16,384 descriptors",
    ) {
        each_user(test);
    }
}

#[test]
fn threads_come_with_load_and_go_with_it_and_lead_nowhere() {
    each_user_with_cores(|scene| {
        let script = r#"
race(100, churn('alone')); print(threads())
load()
import resource
def tries(act):
    try: act(); return 'done'
    except OSError: return 'refused'
for _ in range(100):
    load(); other = max(map(int, os.listdir('/proc/1/task')))
    results = {tries(lambda: open(f'/proc/{other}/root{os.getcwd()}/planted', 'w')), tries(lambda: resource.prlimit(other, resource.RLIMIT_NOFILE, (3, 3)))}
    if other > 1 and os.path.exists(f'/proc/1/task/{other}'): break
print(results, tries(lambda: open(f'/proc/{os.getpid()}/cwd/made', 'w')))
while threads() > 1: time.sleep(0.05)
os.mkdir('after')
"#;
        assert_eq!(python(scene, script), "1\n{'refused'} done");
    });
}

#[test]
fn many_callers_are_served_under_a_low_limit_on_descriptors() {
    each_user(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": [".", "../store"]}}));
        let script = "mkdir ../store; (cd ../store; mkdir $(seq 20); for n in *; do touch $n/a $n/b; done)
            ulimit -n 48; srt -s ../settings.json sh -c 'seq 16 | xargs -P16 -I@ sh -ec \"cp -al ../store l@; cp -r ../store c@\"'
            find . -type f | wc -l";
        assert_eq!(scene.outside(script).ok(), "1280");
    });
}

#[test]
fn each_caller_keeps_its_own_umask() {
    each_user_with_cores(|scene| {
        let script = r#"
load()
for mask in [0o077, 0o002, 0o027]:
    if os.fork() == 0:
        os.umask(mask)
        for n in range(1000):
            made = os.fstat(file := os.open(f'{mask}-{n}', os.O_CREAT | os.O_WRONLY, 0o666)); os.close(file)
            if made.st_mode & 0o777 != 0o666 & ~mask: os._exit(1)
        os._exit(0)
print([os.wait()[1] for _ in range(3)])
"#;
        assert_eq!(python(scene, script), "[0, 0, 0]");
    });
}

#[test]
fn a_rename_cannot_come_between_a_verdict_and_its_act() {
    each_user_with_cores(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["locke[d]/*.txt"]}}));
        for act in [
            "os.close(os.open('a.txt', os.O_CREAT | os.O_WRONLY, dir_fd=folder))",
            "os.mkdir('a.txt', dir_fd=folder)",
            "os.link('source', 'a.txt', dst_dir_fd=folder, follow_symlinks=False)",
            "open('new', 'w').close(); os.rename('new', 'a.txt', dst_dir_fd=folder)",
        ] {
            scene.start_over("mkdir free; touch source");
            let script = format!(
                r#"
folder, made = os.open('free', os.O_RDONLY), []
def plant(n):
    {act}; made.append(n)
    (os.rmdir if os.path.isdir(f'/proc/self/fd/{{folder}}/a.txt') else os.unlink)('a.txt', dir_fd=folder)
def flip(n): os.rename('free', 'locked'); os.rename('locked', 'free')
load()
race(1500, plant, flip, churn('one'))
print(len(made) > 0, os.path.exists('locked/a.txt'))
"#
            );
            assert_eq!(python(scene, &script), "True False", "{act}");
        }
    });
}

#[test]
fn a_file_that_is_being_made_is_never_one_that_is_linked_from_outside() {
    each_user_with_cores(|scene| {
        scene.start_over("echo kept > ../store; ln ../store linked");
        let script = r#"
written = []
def write(n):
    with open('name', 'w') as file: file.write('changed'); written.append(n)
    os.unlink('name')
load()
race(2000, write, lambda n: (os.link('linked', 'name'), os.unlink('name')), churn('one'))
print(len(written) > 0)
"#;
        assert_eq!(python(scene, script), "True");
        assert_eq!(scene.outside("cat ../store").ok(), "kept");
    });
}

/// Links each of 400 files from outside while `rival` takes its name, and then writes to the new names.
fn link_while(prepare: &str, rival: &str) {
    each_user_with_cores(|scene| {
        scene.start_over("mkdir ../store; cd ../store; for n in $(seq 0 399); do echo kept > $n; done; cp -al . $OLDPWD");
        let script = format!(
            r#"
load()
for n in range(400):
    {prepare}
    race(1, lambda _: os.link(str(n), f'{{n}}.new'), lambda _: {rival})
linked = [name for name in os.listdir() if name.endswith('.new')]
for name in linked: open(name, 'a').write('changed')
print(len(linked) > 0)
"#
        );
        assert_eq!(python(scene, &script), "True");
        assert_eq!(scene.outside("cat ../store/* | uniq").ok(), "kept");
    });
}

#[test]
fn a_link_and_a_removal_cannot_make_an_outside_file_the_sandboxs_own() {
    link_while("pass", "os.unlink(str(n))");
}

#[test]
fn a_link_and_a_rename_cannot_make_an_outside_file_the_sandboxs_own() {
    link_while(
        "open(f'{n}.own', 'w').close()",
        "os.rename(f'{n}.own', str(n))",
    );
}

/// Lists the working directory in one call after another. Each keeps a rename into it waiting in the kernel.
const LISTER: &str = r#"
import ctypes
def keep_listing():
    if os.fork() == 0:
        folder, buffer = os.open('.', os.O_RDONLY), ctypes.create_string_buffer(8 << 20)
        while True: ctypes.CDLL(None).getdents64(folder, buffer, len(buffer)); os.lseek(folder, 0, 0)
def make(path): os.close(os.open(path, os.O_CREAT | os.O_EXCL | os.O_WRONLY))
def quietly(*acts):
    for act, *words in acts:
        try: act(*words)
        except OSError: pass
"#;

#[test]
fn a_folder_cannot_take_a_files_place_in_a_rename() {
    each_user_with_cores(|scene| {
        scene.set(json!({"filesystem": {"allowWrite": ["."], "denyWrite": ["locke[d]/*.txt"]}}));
        scene.start_over("mkdir s; seq 8000 | xargs touch");
        let script = r#"
moved, is_done = [], False
def move(n):
    make('s/name'); os.rename('s/name', 'locked'); moved.append(n)
    quietly((os.unlink, 'locked'), (os.rmdir, 'locked'))
def swap():
    while not is_done:
        quietly((os.unlink, 's/name'), (os.mkdir, 's/name'), (make, 's/name/a.txt')); time.sleep(0.002)
        quietly((os.unlink, 's/name/a.txt'), (os.rmdir, 's/name')); time.sleep(0.001)
load(); keep_listing(); (swapper := threading.Thread(target=swap)).start()
for _ in range(300):
    if len(moved) < 150 and not os.path.isdir('locked'): race(50, move)
is_done = True; swapper.join()
print(len(moved) > 0, os.path.exists('locked/a.txt'))
"#;
        assert_eq!(python(scene, &format!("{LISTER}{script}")), "True False");
    });
}

#[test]
fn a_caller_without_a_free_descriptor_removes_no_file_of_anothers() {
    each_user_with_cores(|scene| {
        let script = r#"
import resource
load()
if (child := os.fork()) == 0:
    resource.setrlimit(resource.RLIMIT_NOFILE, (3, 3))
    while True:
        try: os.open('name', os.O_CREAT | os.O_EXCL | os.O_WRONLY)
        except OSError: pass
lost = 0
for n in range(2000):
    os.close(os.open('own', os.O_CREAT | os.O_EXCL | os.O_WRONLY)); os.rename('own', 'name')
    try: os.unlink('name')
    except FileNotFoundError: lost += 1
for n in range(2000):
    file = os.open('name', os.O_CREAT | os.O_WRONLY); os.write(file, b'x'); os.close(file)
    try: os.unlink('name')
    except FileNotFoundError: lost += 1
os.kill(child, 9)
print(lost)
"#;
        assert_eq!(python(scene, script), "0");
    });
}

#[test]
fn two_calls_cannot_complete_a_repository_between_them() {
    each_user_with_cores(|scene| {
        let script = r#"
for n in range(300):
    os.makedirs(f'{n}/hooks'); open(f'{n}/hooks/post-checkout', 'w').close(); open(f'{n}/HEAD', 'w').close()
load()
for n in range(300): race(1, lambda _: os.mkdir(f'{n}/objects'), lambda _: os.mkdir(f'{n}/refs'))
print({len(os.listdir(str(n))) for n in range(300)})
"#;
        assert_eq!(python(scene, script), "{3}");
    });
}
