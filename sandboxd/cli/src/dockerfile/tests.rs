use super::*;

const FILE: &str = r#"# A comment
ARG TAG=1 OTHER=$TAG
from debian:${TAG}
arg OTHER TARGETARCH
ENV A="x y" \
    # between lines
    B='$A'
env OLD a  "b"
run apt-get update && \
  # why
  apt-get install x
RUN ["echo", "a b"]
RUN cat <<EOF >/a
one
EOF
copy --chmod=755 ["$OTHER.sh", "/bin/"]
EXPOSE 80
ENTRYPOINT ["serve"]
CMD ["--port", "80"]
HEALTHCHECK CMD curl localhost
"#;

#[test]
fn a_file_reads_the_same_however_it_was_saved() {
    let given = [("TAG".into(), "12".into())].into();
    let clean = translate(FILE, &given).unwrap();
    let steps: Vec<_> = clean
        .steps
        .iter()
        .map(|it| format!("{} {} {}{}", it.line, it.kind, it.args.join("|"), it.sources.concat()))
        .collect();
    let expected = [
        "4 ARG OTHER|12",
        "4 ARG TARGETARCH|amd64",
        r"5 ENV A|x y|B|\$A",
        "8 ENV OLD|a  b",
        "9 RUN apt-get update &&   apt-get install x",
        "12 RUN exec echo 'a b'",
        "13 RUN cat <<EOF >/a\none\nEOF\n",
        "16 COPY /bin/|0:0|75512.sh",
    ];
    assert_eq!(steps, expected);
    assert_eq!(
        (&*clean.from, clean.start.as_deref(), clean.ready.as_deref()),
        ("debian:12", Some("exec serve --port 80"), Some("curl localhost"))
    );
    assert_eq!(clean.notes, ["line 17: EXPOSE has no effect on a sandbox"]);
    assert_eq!(
        translate(&format!("\u{feff}{}", FILE.replace('\n', "\r\n")), &given).unwrap(),
        clean
    );
}

#[test]
fn a_bare_here_document_is_the_script() {
    let steps =
        translate("FROM a\nrun <<'END'\necho $A\nEND\nRUN echo $((1<<4))", &BTreeMap::new())
            .unwrap()
            .steps;
    assert_eq!([&steps[0].args[0], &steps[1].args[0]], ["echo $A\n", "echo $((1<<4))"]);
}

#[test]
fn what_is_not_supported_is_named_with_its_line() {
    for (text, named) in [
        ("onbuild RUN x", "line 2: ONBUILD: this instruction is not supported"),
        ("FROM b", "line 2: FROM: a build in several stages"),
        ("COPY --from=a x y", "line 2: COPY: --from is not supported"),
        ("RUN --mount=type=cache,target=/x true", "line 2: RUN: --mount is not supported"),
        ("ADD https://a.org/b /", "unpacking https://a.org/b is not supported"),
        ("ENV A=1 B", "'B' is not name=value"),
        ("FETCH x", "line 2"),
    ] {
        let error =
            format!("{:#}", translate(&format!("FROM a\n{text}\n"), &BTreeMap::new()).unwrap_err());
        assert!(error.contains(named), "{error}");
    }
}

#[rustfmt::skip]
const WORDS: &[&str] = &[
    "\n", "\\\n", "\\", "\"", "'", "$", "${", "${A:-", "}", "[", "]", ",", "=", "#", " ", "é", "<<EOF",
    "<<-", "\nEOF\n", "--", "--chown=", "\nSHELL [", "\nUSER ", "\nWORKDIR ", "\nADD ", "\nLABEL ",
    "# escape=`\n", "\nSTOPSIGNAL ", "NONE",
];

proptest::proptest! {
    #![proptest_config(sandboxd_fuzz::config(500))]

    #[test]
    fn fuzz_any_file_is_translated_or_refused_and_its_line_ends_make_no_difference(
        damage in sandboxd_fuzz::damage(WORDS),
    ) {
        let text = damage.to_text(FILE).replace('\r', "");
        let [plain, windows] = [text.clone(), text.replace('\n', "\r\n")]
            .map(|text| translate(&text, &BTreeMap::new()).ok());
        proptest::prop_assert_eq!(plain, windows);
    }
}
