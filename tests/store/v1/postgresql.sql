SET statement_timeout = 0;
SET lock_timeout = 0;
SET idle_in_transaction_session_timeout = 0;
SET client_encoding = 'UTF8';
SET standard_conforming_strings = on;
SELECT pg_catalog.set_config('search_path', '', false);
SET check_function_bodies = false;
SET xmloption = content;
SET client_min_messages = warning;
SET row_security = off;
CREATE SCHEMA fixture_v1;
SET default_tablespace = '';
SET default_table_access_method = heap;
CREATE TABLE fixture_v1.arrivals (
    chain text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    call text COLLATE pg_catalog."C",
    hash text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C",
    arrival bigint NOT NULL
);
ALTER TABLE fixture_v1.arrivals ALTER COLUMN arrival ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME fixture_v1.arrivals_arrival_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE fixture_v1.blocks (
    number bigint NOT NULL,
    earliest text NOT NULL COLLATE pg_catalog."C",
    latest text NOT NULL COLLATE pg_catalog."C",
    lowest_call text NOT NULL COLLATE pg_catalog."C",
    highest_call text NOT NULL COLLATE pg_catalog."C",
    outlines text NOT NULL COLLATE pg_catalog."C",
    sessions text NOT NULL COLLATE pg_catalog."C",
    calls text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.chains (
    chain text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    hash text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.checkpoints (
    records bigint NOT NULL,
    line text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.counters (
    policy text NOT NULL COLLATE pg_catalog."C",
    budget text NOT NULL COLLATE pg_catalog."C",
    period text NOT NULL COLLATE pg_catalog."C",
    split text NOT NULL COLLATE pg_catalog."C",
    used text NOT NULL COLLATE pg_catalog."C",
    cap text NOT NULL COLLATE pg_catalog."C",
    label text NOT NULL COLLATE pg_catalog."C",
    ends double precision
);
CREATE TABLE fixture_v1.facts (
    policy text NOT NULL COLLATE pg_catalog."C",
    session text NOT NULL COLLATE pg_catalog."C",
    name text NOT NULL COLLATE pg_catalog."C",
    key text NOT NULL COLLATE pg_catalog."C",
    expires double precision,
    sealed bytea NOT NULL
);
CREATE TABLE fixture_v1.grants (
    id text NOT NULL COLLATE pg_catalog."C",
    policy text NOT NULL COLLATE pg_catalog."C",
    tool text NOT NULL COLLATE pg_catalog."C",
    session text COLLATE pg_catalog."C",
    expires double precision,
    sealed bytea NOT NULL
);
CREATE TABLE fixture_v1.marks (
    session text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    note bytea
);
CREATE TABLE fixture_v1.meta (
    name text NOT NULL COLLATE pg_catalog."C",
    value text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.pins (
    policy text NOT NULL COLLATE pg_catalog."C",
    source text NOT NULL COLLATE pg_catalog."C",
    tool text NOT NULL COLLATE pg_catalog."C",
    accepted text COLLATE pg_catalog."C",
    offered text COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.policies (
    digest text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.records (
    "position" bigint NOT NULL,
    chain text NOT NULL COLLATE pg_catalog."C",
    seq bigint NOT NULL,
    call text COLLATE pg_catalog."C",
    hash text NOT NULL COLLATE pg_catalog."C",
    body text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.replays (
    key text NOT NULL COLLATE pg_catalog."C",
    call text NOT NULL COLLATE pg_catalog."C",
    sealed bytea,
    rowid bigint NOT NULL
);
ALTER TABLE fixture_v1.replays ALTER COLUMN rowid ADD GENERATED ALWAYS AS IDENTITY (
    SEQUENCE NAME fixture_v1.replays_rowid_seq
    START WITH 1
    INCREMENT BY 1
    NO MINVALUE
    NO MAXVALUE
    CACHE 1
);
CREATE TABLE fixture_v1.requests (
    id text NOT NULL COLLATE pg_catalog."C",
    policy text NOT NULL COLLATE pg_catalog."C",
    session text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    state text NOT NULL COLLATE pg_catalog."C",
    expires double precision NOT NULL,
    answered_by text COLLATE pg_catalog."C",
    answer bytea,
    sealed bytea
);
CREATE TABLE fixture_v1.running (
    call text NOT NULL COLLATE pg_catalog."C",
    owner text NOT NULL COLLATE pg_catalog."C",
    policy text NOT NULL COLLATE pg_catalog."C",
    session text NOT NULL COLLATE pg_catalog."C",
    tool text NOT NULL COLLATE pg_catalog."C",
    effect text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    origin text NOT NULL COLLATE pg_catalog."C",
    deadline double precision NOT NULL,
    held text NOT NULL COLLATE pg_catalog."C",
    root text NOT NULL COLLATE pg_catalog."C",
    stale text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.sessions (
    policy text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    root text NOT NULL COLLATE pg_catalog."C",
    principal text COLLATE pg_catalog."C",
    scopes text NOT NULL COLLATE pg_catalog."C",
    context bytea NOT NULL,
    turn bigint DEFAULT 0 NOT NULL,
    steps bigint DEFAULT 0 NOT NULL,
    repeated text DEFAULT ''::text NOT NULL COLLATE pg_catalog."C",
    repeats bigint DEFAULT 0 NOT NULL
);
CREATE TABLE fixture_v1.texts (
    policy text NOT NULL COLLATE pg_catalog."C",
    session text NOT NULL COLLATE pg_catalog."C",
    id text NOT NULL COLLATE pg_catalog."C",
    sealed bytea NOT NULL
);
CREATE TABLE fixture_v1.tokens (
    id text NOT NULL COLLATE pg_catalog."C",
    policy text NOT NULL COLLATE pg_catalog."C",
    digest text NOT NULL COLLATE pg_catalog."C",
    parent text COLLATE pg_catalog."C",
    expires double precision,
    sealed bytea NOT NULL
);
CREATE TABLE fixture_v1.words (
    policy text NOT NULL COLLATE pg_catalog."C",
    session text NOT NULL COLLATE pg_catalog."C",
    word text NOT NULL COLLATE pg_catalog."C",
    text text NOT NULL COLLATE pg_catalog."C"
);
CREATE TABLE fixture_v1.writers (
    id text NOT NULL COLLATE pg_catalog."C",
    commits bigint NOT NULL,
    fenced bigint,
    used double precision NOT NULL,
    CONSTRAINT writers_check CHECK ((commits <= fenced))
)
WITH (fillfactor='20');
INSERT INTO fixture_v1.arrivals OVERRIDING SYSTEM VALUE VALUES ('4cf27f1f8d0f', 32, 'e9330ebf5b92add601da8', 'ee340cb9cc921ec08b50466d9163486ccaa586eea33d01ff6fcafaeb29f87711', '{"v":1,"chain":"4cf27f1f8d0f","seq":32,"prev":"20d67ed1ca80c9e1c7b5eb6890b7c227177fc08c52644a95d67b9211d0d2b90d","time":"2027-01-04T15:41:26.388157+00:00","kind":"decision","call":"e9330ebf5b92add601da8","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"pay","args":{"amount":20},"args_digest":"ac9d789ab147f6655fda6852e7f34fe9","verdict":"allow","rule":"allow: true","effect":"irreversible","call_id":"paid","isolation":"none","owner":"25315-5eb9fe96eefa","spend":{"daily":"20","each":"20"}}', 32);
INSERT INTO fixture_v1.arrivals OVERRIDING SYSTEM VALUE VALUES ('4cf27f1f8d0f', 33, 'e9330ebf5b92add601da8', '3a37d459653ae130088710194306de5bf22e9e3e6af9ad08cc464090897addd9', '{"v":1,"chain":"4cf27f1f8d0f","seq":33,"prev":"ee340cb9cc921ec08b50466d9163486ccaa586eea33d01ff6fcafaeb29f87711","time":"2027-01-04T15:41:26.390489+00:00","kind":"outcome","call":"e9330ebf5b92add601da8","status":"ok","duration_ms":0.256,"result":"receipt for 20","result_digest":"808745ee227ff9b2c8779d60344d810c","spend":{"daily":"20","each":"20"}}', 33);
INSERT INTO fixture_v1.arrivals OVERRIDING SYSTEM VALUE VALUES ('4cf27f1f8d0f', 34, 'e9330ebf5c9b8b1be5f3f', 'a3c52ec3a9357cd24d73ea9974b977b1b4362135ec94cf0cd5ac02940f6f2759', '{"v":1,"chain":"4cf27f1f8d0f","seq":34,"prev":"3a37d459653ae130088710194306de5bf22e9e3e6af9ad08cc464090897addd9","time":"2027-01-04T15:41:26.392169+00:00","kind":"decision","call":"e9330ebf5c9b8b1be5f3f","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"pay","args":{"amount":7},"args_digest":"94cd407322c90255a604704b9edd4d61","verdict":"allow","rule":"allow: true","effect":"irreversible","call_id":"running","isolation":"none","owner":"25315-5eb9fe96eefa","spend":{"daily":"7","each":"7"}}', 34);
INSERT INTO fixture_v1.chains VALUES ('4cf27f1f8d0f', 31, '20d67ed1ca80c9e1c7b5eb6890b7c227177fc08c52644a95d67b9211d0d2b90d');
INSERT INTO fixture_v1.checkpoints VALUES (0, '{"v":1,"kind":"checkpoint","key":"b75bd7021b79fc92db6b24bfb1f56141e78be330a29737eb29475d18fec2c320","time":"2027-01-04T15:41:26.232970+00:00","heads":{},"signature":"4dbae63619537b87a4a375e94a6a10b0585c7d446552f7da2dd45391fd4f1188682559c6bd11a057ccd20943a5f37bb7cb90f0e852cf2a52ed546af75c98380d"}');
INSERT INTO fixture_v1.checkpoints VALUES (31, '{"v":1,"kind":"checkpoint","key":"b75bd7021b79fc92db6b24bfb1f56141e78be330a29737eb29475d18fec2c320","time":"2027-01-04T15:41:26.386815+00:00","heads":{"4cf27f1f8d0f":{"seq":31,"hash":"20d67ed1ca80c9e1c7b5eb6890b7c227177fc08c52644a95d67b9211d0d2b90d"}},"signature":"20011ea85409cc03880493ebb3bfee6bcef9fe379f30c21ea051b0b36d82e0fda4c6fd0c1b20df43a31169329876175f541298c15fd0dbb2978a2698ed81de01"}');
INSERT INTO fixture_v1.counters VALUES ('shop', 'model', '2100-01-01', '', '0.02', '1', '', 4102531200);
INSERT INTO fixture_v1.counters VALUES ('shop', 'daily', '2100-01-01', 'dcaddf55efc10bf1591b1165f5ad9da6', '3', '100', 'cy', 4102531200);
INSERT INTO fixture_v1.counters VALUES ('shop', 'each', 'session e9330ebf5891397915f9d', '', '3', '60', '', NULL);
INSERT INTO fixture_v1.counters VALUES ('shop', 'daily', '2100-01-01', 'e42f0d50d7c5fd7fd374e04be16f36f0', '41', '100', 'ana', 4102531200);
INSERT INTO fixture_v1.counters VALUES ('shop', 'each', 'session chat', '', '41', '60', '', NULL);
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	taint', '754ce7b5805c4d192ed79e276f76abac', NULL, '\x01e674e9e78199f090ad29892c7a2d286a9235061afb4782f18e1a62ac0cdfa116');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', 'order', 'a32251fe5d21f728ba07543ad74e6e8e', NULL, '\x0150ad0050a611f604a733b1bcc3fb67ff2977a29357e32f5f5e835a47354319b9f2d20c739bdd835bf7');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', 'order', '5d40cc640f5ef1cd5ce79bc57fa75fc1', NULL, '\x01ddca49a3c8c0200a53ce468457997a4c943cde2d97dce99a0c9e302a062b3adc443f83ebd68ffb887c');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	planted', '926a949c4f2bf5ff0cc50461d9cc9935', NULL, '\x012c26f5f08b0d85e2951c98ed8500406a2bd138ddfc82482141604dcedb1ecdbc');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	history', 'c98bf9282d9f28507bd03e96585b65fd', NULL, '\x01236320299e5a417e5ca779750f19139473c5de9032e6b818fba14fed64');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	history', 'c87ed954a629cf4d464c4fbb08439996', NULL, '\x01637da0549979dfd5025d34f5b1e3e2e4a2a197dc0532c7c30c152e2611');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	had', '5e1838050d946eceb4732443445abad1', NULL, '\x013923bf36ce982e6bfe8f32253397c98bbc932208f09042f039da194ea312cf52');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	planted', 'b5e7a2c72544530840fca71016884f87', NULL, '\x01ea2cbf676f2093ca24dc31f9d15885f221df1f13dbc9c00a9d736dc77dcfb357');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	planted', 'd06de13189d3a227300f8a4770e01c97', NULL, '\x01b3734a923deaf24aa5ad7fa64df311b2b5012ca5840877297660e8ba8aa4a550');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	planted', 'ee15607a5af512f0605e92a0855e4c8e', NULL, '\x012dc60c99571bd90d0973dcc2744b9985e1ccadcc7600f6c9fa4d85290ae5328c');
INSERT INTO fixture_v1.facts VALUES ('shop', 'e9330ebf5891397915f9d', '	taint', 'b713d638f91baeec17bac792b2ac35aa', NULL, '\x019257b839f392ea403fa7aab5c0596a8c347eb079beaa30af87e85df4488c50f3');
INSERT INTO fixture_v1.facts VALUES ('shop', 'chat', '	planted', '5979a15282f1b75e85ee9879f1ecdb9c', NULL, '\x01c028fd5bdf172804c80af26618227c205943ae51c93864884c3467663d44570e');
INSERT INTO fixture_v1.grants VALUES ('e9330ebf57c0990bcf0d9', 'shop', 'send', 'chat', NULL, '\x01b4cdc657bb4f51b4acd7c2d2671f8ef23a510558f8fd3618f95ffa32af9fd8ed408a5a888a6caa119c537b5571fa60dcbe3bfcadeaca890cd3d8537da8cba4f58abfac86e72cbff2fc2a3c74256519fb8d1b9960da820f75a9ae0bf8b142bf460ae2051788b3ebf249e143db0db345db0fc051fbc3f327ef2d3d62ca08f0a4d93a9adc96dad27ddd56ca12419a0b73a2574025c85a2889f3d0a56fe9cb6a1594c3501b65d5e0f59888306f098de675704c832c003602c49f9418a869e986019626508d7c223105e6f8259418fda08c472b036b5793d7ee68f21488f3329923cb28a1101ba3992efc443b4ce8bf165f013450ba2c6efd406d150eacfc080ac7d6d09c1614eb8293671acd61116c36cc66');
INSERT INTO fixture_v1.grants VALUES ('e9330ebf583521760ca10', 'shop', 'send', NULL, 4102491600, '\x0122ff9fe8a729119a3649f037d6e344c092e4b0081adaf6e6620afb8e521d2d8aa3393e7e83e6cdcd975145e7fe4c8dac8bb4260eeaa165e48eeedfc9d345fe481bc6f366c6bb3019eb89abfbec59dcabb3c3bb0aee2b3b2c2e851c39154570184fa9d88770e86cad0b7b8320ecb567dec7d80e24b57b3b425d0b00346ed4220ac50077e6e1f9eb2e150e375a13778811f4de8483a7ea9053ce6484f829e7293af807a425620cf6e24c065e31e579006eed6b39f07f7e357bdbacab47a9d5e6be06a009a43b1ac2fad807a0075cbd71522319f1458276b733e584418488cb25914937fc58febbacff3b8f9930a039b3485091fbe6cabbab8da220edac3593e5d29a51f63e74807635dd23b75c6219135a2a835e22');
INSERT INTO fixture_v1.marks VALUES ('chat', '171aba7d9b7b4cfd5212f347632ce85a', 'succeeded', NULL);
INSERT INTO fixture_v1.marks VALUES ('', '365c4aae9207882e076051a04be15857', 'unknown', '\x0119c409ef0804ca5fb99229cfcd979c3ae12f53077ec354cd2972cb935bd0bfa0596a9081d100c2761b42fd9d1c23fb9c11bdd8');
INSERT INTO fixture_v1.marks VALUES ('chat', 'ad084d9dd732871fa0964ab1980bba0f', 'rejected', '\x0108b0908f46f4045af918a64bd4ed9e6a38fcfc308d50722b809b2bdea6956ab359301b280c462503f609041cbf1cace493b5ea69027ece6e620ff02fab0292488891e4e8103a22270b39f06b4d');
INSERT INTO fixture_v1.marks VALUES ('chat', '937d39fb0efbaf081f7c44cd71d7f7e0', 'succeeded', NULL);
INSERT INTO fixture_v1.marks VALUES ('e9330ebf5891397915f9d', '0bbabe0a421269090c60e091fa01a934', 'succeeded', NULL);
INSERT INTO fixture_v1.marks VALUES ('chat', 'ac9d789ab147f6655fda6852e7f34fe9', 'succeeded', NULL);
INSERT INTO fixture_v1.meta VALUES ('id', 'c06b595d-4b05-43ea-8e94-daf2a05f80c5');
INSERT INTO fixture_v1.meta VALUES ('tool-gateway format', '1');
INSERT INTO fixture_v1.meta VALUES ('key', '4310c8c066629af7');
INSERT INTO fixture_v1.policies VALUES ('da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba');
INSERT INTO fixture_v1.records VALUES (1, '4cf27f1f8d0f', 1, NULL, '71a59e1497ac778d98447093bfe0713edbb201f0aeb3d42b1804cc3b8c971c7b', '{"v":1,"chain":"4cf27f1f8d0f","seq":1,"prev":"0000000000000000000000000000000000000000000000000000000000000000","time":"2027-01-04T15:41:26.238392+00:00","kind":"policy","call":null,"policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","path":null,"text":"{\"version\":1,\"name\":\"shop\",\"budgets\":{\"daily\":{\"limit\":100,\"per\":\"day\",\"by\":\"context.customer\"},\"each\":{\"limit\":60,\"per\":\"session\"},\"model\":{\"limit\":1,\"per\":\"day\",\"meters\":\"model\"}},\"prices\":{\"small\":{\"input\":1000,\"output\":1000}},\"defaults\":{\"sandbox\":\"none\"},\"tools\":{\"get_order\":{\"effect\":\"read\",\"remember\":[{\"fact\":\"order\",\"key\":\"args.id\"}]},\"cancel\":{\"effect\":\"write\",\"rules\":[{\"require\":\"fact(\\\"order\\\", args.id).open\"},{\"deny\":\"history(\\\"cancel\\\", \\\"id\\\", args.id) > 0\"}]},\"pay\":{\"effect\":\"irreversible\",\"rules\":[{\"allow\":\"true\"}],\"spend\":{\"daily\":\"args.amount\",\"each\":\"args.amount\"}},\"send\":{\"effect\":\"irreversible\"},\"post\":{\"effect\":\"write\",\"rules\":[{\"deny\":\"session.tainted && !trusted(args.to)\"}]}}}"}');
INSERT INTO fixture_v1.records VALUES (2, '4cf27f1f8d0f', 2, 'e9330ebf38ab9409ca1ca', '0d9e6fb0dcbe479f45b54e806405c5836ad59a23fddad3ee02742e3088241a8d', '{"v":1,"chain":"4cf27f1f8d0f","seq":2,"prev":"71a59e1497ac778d98447093bfe0713edbb201f0aeb3d42b1804cc3b8c971c7b","time":"2027-01-04T15:41:26.252983+00:00","kind":"decision","call":"e9330ebf38ab9409ca1ca","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"get_order","args":{"id":"A1"},"args_digest":"c3cac33eb463c225acb828703775f047","verdict":"allow","rule":null,"effect":"read","isolation":"none","owner":"25315-5eb9fe96eefa"}');
INSERT INTO fixture_v1.records VALUES (3, '4cf27f1f8d0f', 3, 'e9330ebf38ab9409ca1ca', 'bdea90d7a2394ad8721db8b6eb4b392c6814497e4d43005cb6ce351a65d64a01', '{"v":1,"chain":"4cf27f1f8d0f","seq":3,"prev":"0d9e6fb0dcbe479f45b54e806405c5836ad59a23fddad3ee02742e3088241a8d","time":"2027-01-04T15:41:26.257446+00:00","kind":"outcome","call":"e9330ebf38ab9409ca1ca","status":"ok","duration_ms":1.832,"result":{"open":true},"result_digest":"ce8ec469ed2bd7458b75102587959a74"}');
INSERT INTO fixture_v1.records VALUES (4, '4cf27f1f8d0f', 4, 'e9330ebf3c17302981afc', '4fc7e77bf86b94c314f2c88905d109e4bcee16af725c9a6f24db2c1b9baee828', '{"v":1,"chain":"4cf27f1f8d0f","seq":4,"prev":"bdea90d7a2394ad8721db8b6eb4b392c6814497e4d43005cb6ce351a65d64a01","time":"2027-01-04T15:41:26.258211+00:00","kind":"decision","call":"e9330ebf3c17302981afc","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"get_order","args":{"id":"A2"},"args_digest":"56e4de41d48c15f89925694b2abd2aea","verdict":"allow","rule":null,"effect":"read","isolation":"none","owner":"25315-5eb9fe96eefa"}');
INSERT INTO fixture_v1.records VALUES (5, '4cf27f1f8d0f', 5, 'e9330ebf3c17302981afc', 'e9a0fbbdbc5c613d85638915017969251cf62ee498ab3173e45512b96e3b5556', '{"v":1,"chain":"4cf27f1f8d0f","seq":5,"prev":"4fc7e77bf86b94c314f2c88905d109e4bcee16af725c9a6f24db2c1b9baee828","time":"2027-01-04T15:41:26.259168+00:00","kind":"outcome","call":"e9330ebf3c17302981afc","status":"ok","duration_ms":0.107,"result":{"open":true},"result_digest":"ce8ec469ed2bd7458b75102587959a74"}');
INSERT INTO fixture_v1.records VALUES (6, '4cf27f1f8d0f', 6, 'e9330ebf3c7917858edae', '054a661d6af1c99f67fb4e637bd4f36e3752d7a2fe5bf8ffcaf00e35e0a3fb28', '{"v":1,"chain":"4cf27f1f8d0f","seq":6,"prev":"e9a0fbbdbc5c613d85638915017969251cf62ee498ab3173e45512b96e3b5556","time":"2027-01-04T15:41:26.261120+00:00","kind":"decision","call":"e9330ebf3c7917858edae","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"cancel","args":{"id":"A1"},"args_digest":"c460a43399897cc98137d431a5f87da8","verdict":"allow","rule":null,"effect":"write","isolation":"none","owner":"25315-5eb9fe96eefa"}');
INSERT INTO fixture_v1.records VALUES (7, '4cf27f1f8d0f', 7, 'e9330ebf3c7917858edae', '1c610359610c3fceb0a1799b9132e12a6bdf7fa0a6d1115d24b14ded30284b94', '{"v":1,"chain":"4cf27f1f8d0f","seq":7,"prev":"054a661d6af1c99f67fb4e637bd4f36e3752d7a2fe5bf8ffcaf00e35e0a3fb28","time":"2027-01-04T15:41:26.262917+00:00","kind":"outcome","call":"e9330ebf3c7917858edae","status":"ok","duration_ms":0.103,"result":null,"result_digest":"75ac683ce26b40b1390f7b9bb71feea6"}');
INSERT INTO fixture_v1.records VALUES (8, '4cf27f1f8d0f', 8, NULL, '85cf7f57da00de5d26595777f518353daf7772536af777a1ccad689aaa8d3bac', '{"v":1,"chain":"4cf27f1f8d0f","seq":8,"prev":"1c610359610c3fceb0a1799b9132e12a6bdf7fa0a6d1115d24b14ded30284b94","time":"2027-01-04T15:41:26.327957+00:00","kind":"model","call":null,"policy":"shop","session":"chat","principal":null,"model":"small","tokens":{"input_tokens":10,"output_tokens":10},"cost":"0.02"}');
INSERT INTO fixture_v1.records VALUES (9, '4cf27f1f8d0f', 9, 'e9330ebf4e2c05a2b31f1', 'ae1bc6bb3cf6497272955e9a3c8edc1d88248e05aa8e0d3d675ba7f22bb1bc24', '{"v":1,"chain":"4cf27f1f8d0f","seq":9,"prev":"85cf7f57da00de5d26595777f518353daf7772536af777a1ccad689aaa8d3bac","time":"2027-01-04T15:41:26.333661+00:00","kind":"decision","call":"e9330ebf4e2c05a2b31f1","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"pay","args":{"amount":1},"args_digest":"171aba7d9b7b4cfd5212f347632ce85a","verdict":"allow","rule":"allow: true","effect":"irreversible","call_id":"toolu_1","isolation":"none","owner":"25315-5eb9fe96eefa","spend":{"daily":"1","each":"1"}}');
INSERT INTO fixture_v1.records VALUES (10, '4cf27f1f8d0f', 10, 'e9330ebf4e2c05a2b31f1', '43758225b10fb60da5f5980810ebfe0453bb582ede80899c3a74c96800030143', '{"v":1,"chain":"4cf27f1f8d0f","seq":10,"prev":"ae1bc6bb3cf6497272955e9a3c8edc1d88248e05aa8e0d3d675ba7f22bb1bc24","time":"2027-01-04T15:41:26.337750+00:00","kind":"outcome","call":"e9330ebf4e2c05a2b31f1","status":"ok","duration_ms":0.228,"result":"receipt for 1","result_digest":"6f0ce6c8f104a79ab0ec4c08a972aa4b","spend":{"daily":"1","each":"1"}}');
INSERT INTO fixture_v1.records VALUES (11, '4cf27f1f8d0f', 11, 'e9330ebf500acb35eda20', '2ad8edcd10e1b2352471a097b29bfec15bdb5d0897e6a5ecce418bd394ef5602', '{"v":1,"chain":"4cf27f1f8d0f","seq":11,"prev":"43758225b10fb60da5f5980810ebfe0453bb582ede80899c3a74c96800030143","time":"2027-01-04T15:41:26.341216+00:00","kind":"decision","call":"e9330ebf500acb35eda20","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"pay","args":{"amount":13},"args_digest":"365c4aae9207882e076051a04be15857","verdict":"allow","rule":"allow: true","effect":"irreversible","call_id":"unknown","isolation":"none","owner":"25315-5eb9fe96eefa","spend":{"daily":"13","each":"13"}}');
INSERT INTO fixture_v1.records VALUES (12, '4cf27f1f8d0f', 12, 'e9330ebf500acb35eda20', '6e761520fabd28bf5b95c90d7d8790a057df4ff4b0c311b7108e315ccb65f9ee', '{"v":1,"chain":"4cf27f1f8d0f","seq":12,"prev":"2ad8edcd10e1b2352471a097b29bfec15bdb5d0897e6a5ecce418bd394ef5602","time":"2027-01-04T15:41:26.343279+00:00","kind":"outcome","call":"e9330ebf500acb35eda20","status":"unknown","duration_ms":0.273,"message":"Outcome unknown: ConnectionError. It may or may not have taken effect. Check before you repeat it; the identical call will need a person''s approval.","spend":{"daily":"13","each":"13"}}');
INSERT INTO fixture_v1.records VALUES (13, '4cf27f1f8d0f', 13, 'e9330ebf5117e82e211f1', 'f2603b57a399b5249fd67c844ef0af05085abf09ad68a43bfebcba85bf452a36', '{"v":1,"chain":"4cf27f1f8d0f","seq":13,"prev":"6e761520fabd28bf5b95c90d7d8790a057df4ff4b0c311b7108e315ccb65f9ee","time":"2027-01-04T15:41:26.347329+00:00","kind":"decision","call":"e9330ebf5117e82e211f1","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"waiting"},"args_digest":"cab3721765be844f45095b97a6eef7f5","verdict":"ask","rule":"effect: irreversible","effect":"irreversible","call_id":"waiting","reason":"It can''t be undone, and no rule allows it without approval.","expires":"2100-01-01T12:05:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (14, '4cf27f1f8d0f', 14, 'e9330ebf522a9c7e45ed1', 'd3bef3094cdfc4243b446b19b6dfb4333e9029f0691f76514e625e191108b34c', '{"v":1,"chain":"4cf27f1f8d0f","seq":14,"prev":"f2603b57a399b5249fd67c844ef0af05085abf09ad68a43bfebcba85bf452a36","time":"2027-01-04T15:41:26.350748+00:00","kind":"decision","call":"e9330ebf522a9c7e45ed1","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"approved"},"args_digest":"b4779b2844379651a7b4bf82e4f1edfe","verdict":"ask","rule":"effect: irreversible","effect":"irreversible","call_id":"approved","reason":"It can''t be undone, and no rule allows it without approval.","expires":"2100-01-01T12:05:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (15, '4cf27f1f8d0f', 15, 'e9330ebf52df6ae35529f', 'ea3cb62516a19130cae99ea3441e1194ff8b7d1dff72a64d6e0838dadb78e4bd', '{"v":1,"chain":"4cf27f1f8d0f","seq":15,"prev":"d3bef3094cdfc4243b446b19b6dfb4333e9029f0691f76514e625e191108b34c","time":"2027-01-04T15:41:26.353214+00:00","kind":"decision","call":"e9330ebf52df6ae35529f","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"rejected"},"args_digest":"ad084d9dd732871fa0964ab1980bba0f","verdict":"ask","rule":"effect: irreversible","effect":"irreversible","call_id":"rejected","reason":"It can''t be undone, and no rule allows it without approval.","expires":"2100-01-01T12:05:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (16, '4cf27f1f8d0f', 16, 'e9330ebf537cab495e3a7', 'e860507b868c1b919dad17a29eb84daceeec173ed5c8eec9d992dc8ae18d6eb1', '{"v":1,"chain":"4cf27f1f8d0f","seq":16,"prev":"ea3cb62516a19130cae99ea3441e1194ff8b7d1dff72a64d6e0838dadb78e4bd","time":"2027-01-04T15:41:26.355486+00:00","kind":"decision","call":"e9330ebf537cab495e3a7","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"finished"},"args_digest":"937d39fb0efbaf081f7c44cd71d7f7e0","verdict":"ask","rule":"effect: irreversible","effect":"irreversible","call_id":"finished","reason":"It can''t be undone, and no rule allows it without approval.","expires":"2100-01-01T12:05:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (17, '4cf27f1f8d0f', 17, 'e9330ebf540c8bc2753ab', '494263c289dee792be74fda9ba31d93438fdfcda9f4706263df407cb6af30e98', '{"v":1,"chain":"4cf27f1f8d0f","seq":17,"prev":"e860507b868c1b919dad17a29eb84daceeec173ed5c8eec9d992dc8ae18d6eb1","time":"2027-01-04T15:41:26.357886+00:00","kind":"decision","call":"e9330ebf540c8bc2753ab","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"session grant"},"args_digest":"46bdcef681c3cf612058e8478346d95b","verdict":"ask","rule":"effect: irreversible","effect":"irreversible","call_id":"session grant","reason":"It can''t be undone, and no rule allows it without approval.","expires":"2100-01-01T12:05:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (18, '4cf27f1f8d0f', 18, 'e9330ebf549d7e853066c', '3bb1d00bdfc759bbdd0094262cab2a6750709c2f36715d25db3e6b9499c215ca', '{"v":1,"chain":"4cf27f1f8d0f","seq":18,"prev":"494263c289dee792be74fda9ba31d93438fdfcda9f4706263df407cb6af30e98","time":"2027-01-04T15:41:26.360630+00:00","kind":"decision","call":"e9330ebf549d7e853066c","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"timed grant"},"args_digest":"4ac177c058a0c3fb454259f448dae27e","verdict":"ask","rule":"effect: irreversible","effect":"irreversible","call_id":"timed grant","reason":"It can''t be undone, and no rule allows it without approval.","expires":"2100-01-01T12:05:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (19, '4cf27f1f8d0f', 19, 'e9330ebf522a9c7e45ed1', '8e7a9c4f2fd0c73d7002b6d58aec86e8608536b3b51c77fabe4569be7b5c27c3', '{"v":1,"chain":"4cf27f1f8d0f","seq":19,"prev":"3bb1d00bdfc759bbdd0094262cab2a6750709c2f36715d25db3e6b9499c215ca","time":"2027-01-04T15:41:26.361859+00:00","kind":"answer","call":"e9330ebf522a9c7e45ed1","approved":true,"by":"Bo","reason":null,"edited":false,"grant":null}');
INSERT INTO fixture_v1.records VALUES (20, '4cf27f1f8d0f', 20, 'e9330ebf52df6ae35529f', '7967406d41b88e92eed15d0bef7ab0b93c21b8987b5c851aa12058f25ca11e1e', '{"v":1,"chain":"4cf27f1f8d0f","seq":20,"prev":"8e7a9c4f2fd0c73d7002b6d58aec86e8608536b3b51c77fabe4569be7b5c27c3","time":"2027-01-04T15:41:26.362945+00:00","kind":"answer","call":"e9330ebf52df6ae35529f","approved":false,"by":"Bo","reason":"Not now.","edited":false,"grant":null}');
INSERT INTO fixture_v1.records VALUES (21, '4cf27f1f8d0f', 21, 'e9330ebf537cab495e3a7', '35be2221e7fd329c70b5e36e189dc6c90cb6f701bde07b54ca13adf833690dd2', '{"v":1,"chain":"4cf27f1f8d0f","seq":21,"prev":"7967406d41b88e92eed15d0bef7ab0b93c21b8987b5c851aa12058f25ca11e1e","time":"2027-01-04T15:41:26.363874+00:00","kind":"answer","call":"e9330ebf537cab495e3a7","approved":true,"by":"Bo","reason":null,"edited":false,"grant":null}');
INSERT INTO fixture_v1.records VALUES (22, '4cf27f1f8d0f', 22, 'e9330ebf52df6ae35529f', 'fca5d2bd6c4485f839dd143aa04818a27234fcd6a5a39affa82a84da30983915', '{"v":1,"chain":"4cf27f1f8d0f","seq":22,"prev":"35be2221e7fd329c70b5e36e189dc6c90cb6f701bde07b54ca13adf833690dd2","time":"2027-01-04T15:41:26.365821+00:00","kind":"decision","call":"e9330ebf52df6ae35529f","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"rejected"},"args_digest":"ad084d9dd732871fa0964ab1980bba0f","verdict":"deny","rule":"effect: irreversible","effect":"irreversible","status":"rejected","reason":"Their reason: Not now.","approver":"Bo","continues":true}');
INSERT INTO fixture_v1.records VALUES (23, '4cf27f1f8d0f', 23, 'e9330ebf537cab495e3a7', '5852b8d814ea95925fb7baa3fed9262287a7fb06e8ba793c75226168375df993', '{"v":1,"chain":"4cf27f1f8d0f","seq":23,"prev":"fca5d2bd6c4485f839dd143aa04818a27234fcd6a5a39affa82a84da30983915","time":"2027-01-04T15:41:26.368287+00:00","kind":"decision","call":"e9330ebf537cab495e3a7","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"chat","principal":null,"tool":"send","args":{"to":"finished"},"args_digest":"937d39fb0efbaf081f7c44cd71d7f7e0","verdict":"allow","rule":"effect: irreversible","effect":"irreversible","isolation":"none","owner":"25315-5eb9fe96eefa","approver":"Bo","continues":true}');
INSERT INTO fixture_v1.records VALUES (24, '4cf27f1f8d0f', 24, 'e9330ebf537cab495e3a7', '44bd7467c821643f27b451ee2a45ac67eba9a4bdb0d941a92d23bc0fd7ed542b', '{"v":1,"chain":"4cf27f1f8d0f","seq":24,"prev":"5852b8d814ea95925fb7baa3fed9262287a7fb06e8ba793c75226168375df993","time":"2027-01-04T15:41:26.370318+00:00","kind":"outcome","call":"e9330ebf537cab495e3a7","status":"ok","duration_ms":0.285,"result":"sent to finished","result_digest":"5f9e562a93d4d7c0c1f6193e6f465664"}');
INSERT INTO fixture_v1.records VALUES (25, '4cf27f1f8d0f', 25, 'e9330ebf540c8bc2753ab', '77040e48e6e95b9add67f7bcb3c161e88c649cfcdb3012246ed3f021163b26f1', '{"v":1,"chain":"4cf27f1f8d0f","seq":25,"prev":"44bd7467c821643f27b451ee2a45ac67eba9a4bdb0d941a92d23bc0fd7ed542b","time":"2027-01-04T15:41:26.371371+00:00","kind":"grant","call":"e9330ebf540c8bc2753ab","policy":"shop","session":"chat","tool":"send","free":[],"rules":["effect: irreversible"],"by":"Bo","grant":"e9330ebf57c0990bcf0d9","expires":null}');
INSERT INTO fixture_v1.records VALUES (26, '4cf27f1f8d0f', 26, 'e9330ebf540c8bc2753ab', '4add87591dd0b4bf640269e5c3e7d5087ccba997fd19c44d84d2fc3e22032420', '{"v":1,"chain":"4cf27f1f8d0f","seq":26,"prev":"77040e48e6e95b9add67f7bcb3c161e88c649cfcdb3012246ed3f021163b26f1","time":"2027-01-04T15:41:26.371520+00:00","kind":"answer","call":"e9330ebf540c8bc2753ab","approved":true,"by":"Bo","reason":null,"edited":false,"grant":"e9330ebf57c0990bcf0d9"}');
INSERT INTO fixture_v1.records VALUES (27, '4cf27f1f8d0f', 27, 'e9330ebf549d7e853066c', '1e2010970946be2c4c84f72544fcaf01ea3ed604870cb2bbf8d9f60a4c0c0037', '{"v":1,"chain":"4cf27f1f8d0f","seq":27,"prev":"4add87591dd0b4bf640269e5c3e7d5087ccba997fd19c44d84d2fc3e22032420","time":"2027-01-04T15:41:26.373255+00:00","kind":"grant","call":"e9330ebf549d7e853066c","policy":"shop","session":null,"tool":"send","free":[],"rules":["effect: irreversible"],"by":"Bo","grant":"e9330ebf583521760ca10","expires":"2100-01-01T13:00:00.000000+00:00"}');
INSERT INTO fixture_v1.records VALUES (28, '4cf27f1f8d0f', 28, 'e9330ebf549d7e853066c', 'b24911a96236b91f16dd04b94a9a3f4a70061fcfa9afe3f3433d9802cc3f3bd1', '{"v":1,"chain":"4cf27f1f8d0f","seq":28,"prev":"1e2010970946be2c4c84f72544fcaf01ea3ed604870cb2bbf8d9f60a4c0c0037","time":"2027-01-04T15:41:26.373332+00:00","kind":"answer","call":"e9330ebf549d7e853066c","approved":true,"by":"Bo","reason":null,"edited":false,"grant":"e9330ebf583521760ca10"}');
INSERT INTO fixture_v1.records VALUES (29, '4cf27f1f8d0f', 29, NULL, '82e8a6fcf1fbb4e1b9355d8970c43d004c7d5c2adcb74f74d9fcff34b462173a', '{"v":1,"chain":"4cf27f1f8d0f","seq":29,"prev":"b24911a96236b91f16dd04b94a9a3f4a70061fcfa9afe3f3433d9802cc3f3bd1","time":"2027-01-04T15:41:26.374804+00:00","kind":"token","call":null,"event":"created","token":"e9330ebf5891397915f9d","by":"Bo","policy":"shop","role":"agent","name":"till","expires":null,"principal":null,"scopes":null,"context":["customer"],"may":[]}');
INSERT INTO fixture_v1.records VALUES (30, '4cf27f1f8d0f', 30, 'e9330ebf5968026070558', '7c5200c04468c25f150e417db42af3a3d39b15507038f0fe40a2329fb73274ab', '{"v":1,"chain":"4cf27f1f8d0f","seq":30,"prev":"82e8a6fcf1fbb4e1b9355d8970c43d004c7d5c2adcb74f74d9fcff34b462173a","time":"2027-01-04T15:41:26.379218+00:00","kind":"decision","call":"e9330ebf5968026070558","policy":"shop","policy_digest":"da346b14e34553ef66f0924812600089bfeb8a7f185b834eed329c6500129bba","session":"e9330ebf5891397915f9d","principal":null,"tool":"pay","args":{"amount":3},"args_digest":"0bbabe0a421269090c60e091fa01a934","verdict":"allow","rule":"allow: true","effect":"irreversible","call_id":"key-1","isolation":"none","owner":"25315-5eb9fe96eefa","spend":{"daily":"3","each":"3"}}');
INSERT INTO fixture_v1.records VALUES (31, '4cf27f1f8d0f', 31, 'e9330ebf5968026070558', '20d67ed1ca80c9e1c7b5eb6890b7c227177fc08c52644a95d67b9211d0d2b90d', '{"v":1,"chain":"4cf27f1f8d0f","seq":31,"prev":"7c5200c04468c25f150e417db42af3a3d39b15507038f0fe40a2329fb73274ab","time":"2027-01-04T15:41:26.383773+00:00","kind":"outcome","call":"e9330ebf5968026070558","status":"ok","duration_ms":0.269,"result":"receipt for 3","result_digest":"09f0442dcf6ee71ac1c8615783442d02","spend":{"daily":"3","each":"3"}}');
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e233207bbc2114dac1ee7008791690c6', 'e233207bbc2114dac1ee7008791690c6', '\x01a43be3f06af9de2b516e9141e460a276a493ee0279c77986a00d872d0fabd0a5', 1);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('3de115f87135de2b66b39c9a3a1f180c', 'e9330ebf4e2c05a2b31f1', '\x018d7ec8d3457b90e5344e5fb70b278337c2eda385fc0332c956c297e360aeb5c1e0941f03942863727fde692d6edde756aef525194e05f58ffdb08369f2a227d7548ec49c2b15da11f3636da70b00472c7f25aaabd1228bd0ff858c57e3fc422ef64b61c10ea94075a50d376a203b4b973c02c7', 2);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('86e9b179757ecbcf76f6c01cc1e63f4a', 'e9330ebf500acb35eda20', '\x014f7b11c1bde811a9707be2b446cd747653c73072600d9f70dca9276f6d4e6e7b1a3387ba4d438f3538480ac40b5cdb4389da04d687b01156146fb41c134c1a7793e608ff280c492962257bcc004faf553a97e7f63e53ff213be2f48b9f3250e2cde848fd694a59eb37f1af888a3f8ef20d6dbec118fca2e3882bfd231cdf35744413d3c2c1bc36e744187eba50fdd85e40caa5c9c02c6fadcd74086089ed5a3cef3fe635a69df9c10863c09fd962e70608f8f78aff453a33a8970f482f6fd0ee61b3a6a3ff2d4fece0331ec50d7bb88358aebb34a011671a662f85616892b640727ae9457db776ce0fd2cc380173140e6320ec9c', 3);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('533de4f15b9e5f015085c3a43800664c', 'e9330ebf5117e82e211f1', NULL, 4);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e9330ebf5117e82e211f1', 'e9330ebf5117e82e211f1', NULL, 5);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('d1e3b939461ed08472d29b17fa6c1cfa', 'e9330ebf522a9c7e45ed1', NULL, 6);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e9330ebf522a9c7e45ed1', 'e9330ebf522a9c7e45ed1', NULL, 7);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('8661451c01795be4120c5c035c0dd013', 'e9330ebf540c8bc2753ab', NULL, 12);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e9330ebf540c8bc2753ab', 'e9330ebf540c8bc2753ab', NULL, 13);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('dd236d10156ddf70dd2a8a366784ac27', 'e9330ebf549d7e853066c', NULL, 14);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e9330ebf549d7e853066c', 'e9330ebf549d7e853066c', NULL, 15);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('6beec6277e8672c5cb80aab271c5691b', 'e9330ebf52df6ae35529f', '\x01718d4a51e354f9731e47f79e315e1e43bf8d8223aae0b7f755cb45c92feae40696ab2502a0fde66e5dccc0431119d35b7de58c9757baf47b70a8b1b15f15ef1e79359317c53ee4df9e11a7600be8a843928946c7e4109eb79527084fa340de36183c606a2a93aeea6fcde496cf44dd3e58e6d96cc7a9780a32b1124213718513a366b5c16449aee645ddbff58830c8e81f78f4ca9d2c1abb816c5aefacd63e362eed7168078c8ee22cad43f090d35d39a1b74926f258ec77ed9083b5c0b9a81882000408800b8aa438', 8);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e9330ebf52df6ae35529f', 'e9330ebf52df6ae35529f', '\x01718d4a51e354f9731e47f79e315e1e43bf8d8223aae0b7f755cb45c92feae40696ab2502a0fde66e5dccc0431119d35b7de58c9757baf47b70a8b1b15f15ef1e79359317c53ee4df9e11a7600be8a843928946c7e4109eb79527084fa340de36183c606a2a93aeea6fcde496cf44dd3e58e6d96cc7a9780a32b1124213718513a366b5c16449aee645ddbff58830c8e81f78f4ca9d2c1abb816c5aefacd63e362eed7168078c8ee22cad43f090d35d39a1b74926f258ec77ed9083b5c0b9a81882000408800b8aa438', 9);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('c926c04eae7341f133b96757ff35fdf3', 'e9330ebf537cab495e3a7', '\x013b4bd232a0dcaef36553aa0750bc024d251011f8ab60f87547dcbfba3e002eee9de65b7e63468f0f8785d98303833b9a8565016d8f2128eda837bb2cf1715d8eb49f5c474bf960a8e123c636b713b8333101abac38c8ab3a2c853ae8c691cb3a059ad9d3aaae7dab747c6ccbe76108f9989eee35b98627f57862990202403ea9e78636', 10);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('e9330ebf537cab495e3a7', 'e9330ebf537cab495e3a7', '\x013b4bd232a0dcaef36553aa0750bc024d251011f8ab60f87547dcbfba3e002eee9de65b7e63468f0f8785d98303833b9a8565016d8f2128eda837bb2cf1715d8eb49f5c474bf960a8e123c636b713b8333101abac38c8ab3a2c853ae8c691cb3a059ad9d3aaae7dab747c6ccbe76108f9989eee35b98627f57862990202403ea9e78636', 11);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('9555d79e88e4e77b6498b58a32ed5188', 'until 4102491600.0', NULL, 16);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('39455885bcc8753a0b2934ed373486eb', 'body 9c29770ff12681ae37f8431ea93480a1', NULL, 17);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('c8f3c4d30fae6d8a2cd7ca7291f1c15b', 'e9330ebf5968026070558', '\x01d0b0358fdce4fdd21a8b8407f2fc7e03f431b74e04a72292c85f9b1fbc384172717607e4785763a6a58efcb4e5ba4c529e93884414029fbdaec3255a1aa0e953f2ca7870e29669147bceb03246e99a66b9008ca4eea3e1e2f674f24b13cf106d9ceb27794f27aed8ad968e1cf0a5755436ca79', 18);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('a8c8bfe392a9c881f97d11fd97a0cb31', 'e9330ebf5b92add601da8', '\x01a12e66eb64696253ff6a09f2ee19fef9bbfdc1aa0e980b463ad10a067dae788e0bd8de126362e043279cddeb6c99970c3705ddef96f06828769e92275071f4728fadbf537cab6083d46357c26f6f82f985d246931cf2710d177cc3aa373f3a0cf75a1c779e11e21172cb1647b8a3239d3321ce4ee1', 19);
INSERT INTO fixture_v1.replays OVERRIDING SYSTEM VALUE VALUES ('3fa049186d01fd449194f3a624730679', 'e9330ebf5c9b8b1be5f3f', NULL, 20);
INSERT INTO fixture_v1.requests VALUES ('e9330ebf5117e82e211f1', 'shop', 'chat', 'c5dcc6b60a0c53bff2188d19322ba46f', 'open', 4102488300, NULL, NULL, '\x018bb80b44b9e55d82ce6dbeb2f44070b1a390460fe0bac8028c03814121e4996b0c817d9fb439272338449a677523922e7bc51ba63ac7db48edf49037453dd404b99f756b3b1a9ef722753d02922a63d19269b0f156d25714619484bcc520ba842c9644e652c5974fc5422d41a9c04edc3b8d3d7b30424be980f804402ac5de9fd71390b111dd1a764de72f2df49d9b0fd81860e8e684f8b35fe7cce01cd8e50a6830f99d80b1cf047d4cf4c301bbb76c92052602448916d704e11a1a16f9dcaa6146fc148a5c3ae2f1e1914d7459593443e0d8aa1175d4e11d549ecc504a7a09885e123cd16414dae688ead79716cf737b560509e8225d37e3f95df08f07ad340d42a37224530a633dfc1589ff40e4806338bffdff428837c0dc22bd649ae2558b0a52b07988712aa02b704281fd84fac3f106286a95e0d333eafca46a4a346e17b1b71f5ed53604715cd4e288fe47e6e5a4834dbfba19124c79f9071a31e5d267628203d75fd9804cb8be0cc8e35b878e6d6f244a3476796c526af52fe01b1c513271833ef29747cea441a2f19f5fd71968011b019b13b51f246a4826f2ea86f431d24e1912a0adf698b8d47ec5cf6bf0eaa647a52bd04bad2d47f673875504a34b65f5e21d6d3fd4da36e3a7f0aa1f13920a8ebc91f4');
INSERT INTO fixture_v1.requests VALUES ('e9330ebf522a9c7e45ed1', 'shop', 'chat', 'fda184fcf3e0a8b6b60a37882dd337a4', 'approved', 4102491600, 'Bo', '\x0144bad20b121c671b24e276089986ceab7106a7c19f824942f421ea8fbac6b24133a903fb66530a6f23e41a33d8143a3957beee56b033e93c1a6cf3035d6a81c91511e85c913c', '\x01b6a640d1106d697c4fdd96178ead6e462517de5b70bc031357de200ca3b7c98b1add707d712e85c36dab0d7571ab0d411d9d386396f57d32d6023e32e649327ada720153b27e46b130d664c0201cf07e650887ee4a09c628c5c045ba39b64d8b23b8a6f6b096457506ecff429290f0d53cd196001f9a62d02f1e874dbf9a0654fb474e4b5b63082f3987659ceb007993c471991f3953818587630c111a49b2527086314faf3f2abf4bd6e11d0f9c5f53fd06d83f4e7e85ed648095c6641da4526152eb21a5a5c426f1f31f71a159801a03764879ed1c5a7d711b449f85880d72b1fb2eff3f755c2203e045eae48a23005e7402536269ef601ed7097708bb739cfd61af3ffdd44f7d5abb9c0ba81c854c27ead45dd2b3c732eec4fe5b91d6f849b8686ecd78b8e1ab22d785695960ba3ef767f60faacfc72b45a233d05a8f82dd7daedd3a3e7d6c1021173e4068dc2fb67abcf2862d24b6004236485e31ebefb7e68195fcbc25327c489a0d66f8e74490fa8f6f1456281caa1462519e54dd5d98cdd0a4b1e018ea30fc72a2161ed25f1b84a76913667222bc0cb7eff8d90ac7606d16c34c205891f2b8b3edcc5d3eb00a69f575148585763ae2dac9bb2ee17034b15b013c0501a68d21d166af7f265a62d69bf65c863b0fb4b9');
INSERT INTO fixture_v1.requests VALUES ('e9330ebf52df6ae35529f', 'shop', 'chat', '74de73c422ce21bc8c2f6f0a2db4ff2f', 'rejected', 4102491600, 'Bo', NULL, NULL);
INSERT INTO fixture_v1.requests VALUES ('e9330ebf537cab495e3a7', 'shop', 'chat', 'eb1527ec95db4ffa929e1efeb7d9af50', 'approved', 4102491600, 'Bo', NULL, NULL);
INSERT INTO fixture_v1.requests VALUES ('e9330ebf540c8bc2753ab', 'shop', 'chat', '12fc6c27907f2b148c2b2420917ded44', 'approved', 4102491600, 'Bo', '\x0105f2c20981300193e19e9691a618d3a9f5bbb383daa41104697df0f7258d380b234f1f5d788001ff8339538a13678d2eb0aa02c0e330e1e2afdbb70d1a74f737e2aae2139384', '\x018b6937d27227ae84df31346fb2cf2d2b98a0325cec84b615e07bca11870add5f14f828a524c58196f10ad9b535af8240d8e147a6f032fca7860d0f1d7996fa5045c05b9edcbd1cca3a2b96a67eb6fd369b5c28a654856fd711fdd807e84702c607685c43e552bd3109dad6f1069de30563fca7fe8e1c625193f86efc3699bb2c2305bef970dbec1da4804f95e810756d97175fdcbab8e61545c4003be5eac7b63d84c2243642b2c5c24bce87501dd5118d9d156e140b330ca6121451b9ac1d40a460123ee27e1e337b477e50891a8ee73fe6e701a8872f01691e37c65299642366485c2e8dc3b9f05d5267e722d67ea04190904438a0e599758bf4a6c8d11e57ff02adf0704d90e29bffed01d9907a8e4d70a09e00d29be3289c8a0fdda287654b9ccd7f25780cc29f832d757549788578537b3c666db0913b4a3ba7a4d34574317dd69ea2695c314e8151a5c6c3536b96c522fde052a6744f54a0a62292330b517998c350e1c37488b9e0441614c263efb19c2c7253c83246c92f1005cd182dc29a33d7444def0926fef2591c82b23bdb6b1d3cabc5da3e43e954e9c62fcfdc83f8dc7d9ecc6b1738c7943d486abef784a159798b9897f6f034ecbda3412cd281648a314aeaa3e0e6c91c7884041df8cebd1273cbee8e46e1bbd2f38ef084a07b8144');
INSERT INTO fixture_v1.requests VALUES ('e9330ebf549d7e853066c', 'shop', 'chat', 'ce08e1a1d2ca9403bc464e3a3e9b5454', 'approved', 4102491600, 'Bo', '\x01655e69b38df6afa04d8a5a48f4015c44d48d2dd1fa1efd6a95835b4800b80c5a533a602072ef4ae511b0a5d456ffa376bed95ee11863120fdefecbc87342063b459baead6387', '\x019e7a21eb185beb12a4b5c58b9c76ac405533171ce90ace5b2987f826070d0fdaf93969e6d680b9a3d14d67361c15cd8c75d62ddf18956d4a211ec7193e115bb454e1b9e214258a459f4e70231ea0dd0895e79fe60faf4727fa00d3c6c9b05f33b60cf13321d16bd79df71de66fd8b35c55ecb3ffb33454ff4ae2f5fa8b1b1908eb688e98c89dee542cf859f088a5c06c07ae77c35cbac44dfaae8ced203107c5858d49a78d8dc54629bc51cd661e4976e0cffb4d2677d048d379b4eafd82fcb2e4f7eb2f824bef335af4081fb0994287b75139b15e09083139d11cc46ed0185b3ef8dc796d53e85814a0c7e2b552580c3a006c8ca8a04a3ca2e291843e6c8c5a25e6cdf40aae0f85ee4a290a3c731defee3c8d67444d4244824d90cdaa789df28947666e280e00e628c9a599524627eacb98f524e08740713a022919bf6eb875bc5ae750d175efa172cdc049833e4bd1f0906c38893cb84359c7aa8de1ad760781be4423701c7edea8bfa889effeacc5c2a6597d50191ab331083e8b505b71fcae0bbbc17857d189062e9f86ca0113839d3fde6739d2796079783fe85495ec2ecd0bc4f48053db22398ebb06b9537a92f4ad97060d82b795704bc7740fce2189af7ae3493fd152af801d9ddb90d836ec7f761432dcd565dbe4e373077b14e2');
INSERT INTO fixture_v1.running VALUES ('e9330ebf5c9b8b1be5f3f', '25315-5eb9fe96eefa', 'shop', 'chat', 'pay', 'irreversible', '94cd407322c90255a604704b9edd4d61', 'e9330ebf5c9b8b1be5f3f', 1799077316.3921263, '[["shop","daily","2100-01-01","e42f0d50d7c5fd7fd374e04be16f36f0","7"],["shop","each","session chat","","7"]]', 'chat', '{}');
INSERT INTO fixture_v1.sessions VALUES ('shop', 'chat', 'chat', NULL, '[]', '\x0130dab1bef1da4789bf9216e97addc4e097074032fe32c9752653ddad52423b3e14cf3bff1c96a0bffc5050f7f360', 0, 1, 'bbcda93001748a79f645e41ded0b2248', 1);
INSERT INTO fixture_v1.sessions VALUES ('shop', 'e9330ebf5891397915f9d', 'e9330ebf5891397915f9d', NULL, '[]', '\x01b1f249d3c4fbef914f19dae16a687dc3f7dbb15f7f981ac4d1fae29238204c829ebd46a70df449fd267ce9f669', 0, 0, '', 0);
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf386700ba045ed', '\x01793659493ec252483b2d53a98d2cf0ccc4e986c3694a7030d49f955e48464476af54824b2c11c38164f1e73d0a9c7b23aab0e2dce761d444d5a1b7e324c4662440a9f16fb9842a05e075e156e72c48');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf3bf0e53e3a8ba', '\x01e08917808abf3eba7b520f9c993d243f0fa74065110d26e4eb1f815042fe71e79e488434e72b17ae68a06c87f9f9d888647f4c6050ac167bbbac06e7652f9c9d5b6802b19eb3055134be6a3b692fc917');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf3c5db2f93d373', '\x012fcdc975e79c0399e354508859ab69d87ccada5111af32c48daf828c636ecebb67ab01366222ee011217ef5ff54e5ed446c637e7a8e293068053e3356d8950c4fbbb2089d3ba7cff08c42abd76a7d7d0');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf3d477e3936947', '\x015c17c21190f06dd58b5864fe83a62657b24dca4ef86742664262c82f4b88a6bc37835fa4005439c1fd5febdebf31bfab9370f21f972b9672d6920671d7e51a12c58547ff6ea196f7258961d0f79d8d251511baecc3c46d52c6731a5c6264194780e1cfa37691d3bedb');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf4f8a2d32fc2c3', '\x01bfa55194e862187092712f4b13aec35ea345a568a2c23f122af97885c0620a9732e802006a5c4ff5ef4b5563cf5dd5b4c6364f00bde7fbff5603f0a759b246f15c6363f09306da1ba71e45c05b0e0a54cbd2c8');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf50e551589ae5d', '\x018dcfcdd12a5be0187ee2c87285abf34ba30f7d22493b3f6868b4f1890fb4dc294272ab6bf5b2cfbde0c10858e997827a322fe6437a2ae1cca4a4f9d2ecbe8923d8ca0826f257fa1009b920d5afe0adf5923b0b7da6d003b2cc5c0aa5d1c57f2c4897609c74958902fa93fc622d9bcff4110e6f73a6ad3432f3cfc939ec3d1a80c4d1ef40e9c8c18970a2cd7833e8c2954d31f82fe5ee2df22d89c2a937e3c29713b237eab1992a4f687c14958bfb9f97304c216bebcdbb06d49f3ee2b17ae988c19f6e2d43af6dbeee66eec260d44351dcadd668de404d0a3a0d');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf5774e35ab9c3c', '\x010cdc95e2e0de80921d9f7566133afc4e5130992150bc59ec6e8bd7e78ff38b189b1a078322deb0d907aa6fa98b58122dc3d968e879d5c9287dc92ca2c24f358d5e1ff3e303447b46e29c1631129f2a7b531d70ef40b5f8');
INSERT INTO fixture_v1.texts VALUES ('shop', 'e9330ebf5891397915f9d', 'e9330ebf5ac7876aac124', '\x013a0989c41d68a4630beef698c0b84819309e41799b0e532c16467ce73e638b6d4b1366469c4cdacea01656cfeeb6bdcbe72140bd55bef47b84a9e9c98db4bf39ac258d92ec3bca6563bbbb11b4085b794fa32d');
INSERT INTO fixture_v1.texts VALUES ('shop', 'chat', 'e9330ebf5c6b7eb94c30f', '\x01c634343489accc6ab6006f14e3b3623778fdc4b84c84cb0d58544ff617aff15eece560e977c6531080ad32974b9c04cbc7c4e2b10dc59b7025a18ec3b5555bfc4f3fddbeff303eeb1d7405b49e3dd7f020944a3d');
INSERT INTO fixture_v1.tokens VALUES ('e9330ebf5891397915f9d', 'shop', 'aada140d25b355099f7e115aed262760', NULL, NULL, '\x01af3a459d1d5d339e3588a9d3b274d8c7f88185b5dcf88047e578bd6bed10c415c77831c809eccda20a6676accfd650eb9d5f84658d8ed4e720fdcd52773ea4120f897ad4af5c2210c68feffc2a15ec9b5174f3ae74965ca897142ac67842343b1006b5f3200634e29a3d189e12e3f884d430147ed5860451a3b57d46b921b9e49d66c0bec56cd0a7fa3b0866ed8c45975a31cc14412375c66aed9ef1f4de9da6482e8a150b813f07f61ba59e7780a0eaed1180e3c6832641e3d5500ba0922d3df58c0c58796109d34346d44d233a9a50d5cce1d9b922d64e6744e549d48c21');
INSERT INTO fixture_v1.words VALUES ('shop', 'chat', 'f45711b5002c4754fff01548280c87e8', 'e9330ebf386700ba045ed');
INSERT INTO fixture_v1.words VALUES ('shop', 'chat', 'aa010d99e84e1d9e298756de0c14d60e', 'e9330ebf386700ba045ed');
INSERT INTO fixture_v1.words VALUES ('shop', 'chat', '3d82d07fe47ba874b76932c65aab4d82', 'e9330ebf386700ba045ed');
INSERT INTO fixture_v1.writers VALUES ('c614996f06893101', 43, NULL, 1799077286.393242);
SELECT pg_catalog.setval('fixture_v1.arrivals_arrival_seq', 34, true);
SELECT pg_catalog.setval('fixture_v1.replays_rowid_seq', 20, true);
ALTER TABLE ONLY fixture_v1.arrivals
    ADD CONSTRAINT arrivals_pkey PRIMARY KEY (arrival);
ALTER TABLE ONLY fixture_v1.blocks
    ADD CONSTRAINT blocks_pkey PRIMARY KEY (number);
ALTER TABLE ONLY fixture_v1.chains
    ADD CONSTRAINT chains_pkey PRIMARY KEY (chain);
ALTER TABLE ONLY fixture_v1.checkpoints
    ADD CONSTRAINT checkpoints_pkey PRIMARY KEY (records);
ALTER TABLE ONLY fixture_v1.counters
    ADD CONSTRAINT counters_pkey PRIMARY KEY (policy, budget, period, split);
ALTER TABLE ONLY fixture_v1.facts
    ADD CONSTRAINT facts_pkey PRIMARY KEY (policy, session, name, key);
ALTER TABLE ONLY fixture_v1.grants
    ADD CONSTRAINT grants_pkey PRIMARY KEY (id);
ALTER TABLE ONLY fixture_v1.marks
    ADD CONSTRAINT marks_pkey PRIMARY KEY (session, digest, state);
ALTER TABLE ONLY fixture_v1.meta
    ADD CONSTRAINT meta_pkey PRIMARY KEY (name);
ALTER TABLE ONLY fixture_v1.pins
    ADD CONSTRAINT pins_pkey PRIMARY KEY (policy, source, tool);
ALTER TABLE ONLY fixture_v1.policies
    ADD CONSTRAINT policies_pkey PRIMARY KEY (digest);
ALTER TABLE ONLY fixture_v1.records
    ADD CONSTRAINT records_pkey PRIMARY KEY ("position");
ALTER TABLE ONLY fixture_v1.replays
    ADD CONSTRAINT replays_pkey PRIMARY KEY (key);
ALTER TABLE ONLY fixture_v1.replays
    ADD CONSTRAINT replays_rowid_key UNIQUE (rowid);
ALTER TABLE ONLY fixture_v1.requests
    ADD CONSTRAINT requests_pkey PRIMARY KEY (id);
ALTER TABLE ONLY fixture_v1.running
    ADD CONSTRAINT running_pkey PRIMARY KEY (call);
ALTER TABLE ONLY fixture_v1.sessions
    ADD CONSTRAINT sessions_pkey PRIMARY KEY (policy, id);
ALTER TABLE ONLY fixture_v1.texts
    ADD CONSTRAINT texts_pkey PRIMARY KEY (policy, session, id);
ALTER TABLE ONLY fixture_v1.tokens
    ADD CONSTRAINT tokens_digest_key UNIQUE (digest);
ALTER TABLE ONLY fixture_v1.tokens
    ADD CONSTRAINT tokens_pkey PRIMARY KEY (id);
ALTER TABLE ONLY fixture_v1.words
    ADD CONSTRAINT words_pkey PRIMARY KEY (policy, session, word, text);
ALTER TABLE ONLY fixture_v1.writers
    ADD CONSTRAINT writers_pkey PRIMARY KEY (id);
CREATE INDEX counters_by_end ON fixture_v1.counters USING btree (ends) WHERE (ends IS NOT NULL);
CREATE INDEX grants_by_tool ON fixture_v1.grants USING btree (policy, tool);
CREATE INDEX replays_unfinished ON fixture_v1.replays USING btree (call) WHERE (sealed IS NULL);
CREATE INDEX requests_live ON fixture_v1.requests USING btree (digest) WHERE (sealed IS NOT NULL);
CREATE INDEX running_by_digest ON fixture_v1.running USING btree (digest);
CREATE INDEX running_by_root ON fixture_v1.running USING btree (policy, root);
