PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE lines (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    batch TEXT NOT NULL,
    number INTEGER NOT NULL,
    custom_id TEXT,
    failed INTEGER,  -- null until the line has a result
    content BLOB NOT NULL  -- the request's body, and then its result
);
INSERT INTO "lines" VALUES(1,'batch_59e93837b2434b288f0b5f9f9eb04e54',1,'a',0,CAST('{"id":"batch_req_c5053c9c5ae74f61a3c21d236ce5b867","custom_id":"a","response":{"status_code":200,"request_id":"batch_req_c5053c9c5ae74f61a3c21d236ce5b867","body":"done"},"error":null}
' AS BLOB));
INSERT INTO "lines" VALUES(2,'batch_59e93837b2434b288f0b5f9f9eb04e54',2,NULL,1,CAST('{"id":"batch_req_2cfacf272fca4038a3d9cedc0edd0b35","custom_id":null,"response":{"status_code":400,"request_id":"batch_req_2cfacf272fca4038a3d9cedc0edd0b35","body":{"object":"error","message":"custom_id: object missing required field `custom_id`","type":"BadRequestError","param":"custom_id","code":400,"error":{"object":"error","message":"custom_id: object missing required field `custom_id`","type":"BadRequestError","param":"custom_id","code":400}}},"error":{"code":"BadRequestError","message":"custom_id: object missing required field `custom_id`","param":"custom_id","line":2}}
' AS BLOB));
INSERT INTO "lines" VALUES(3,'batch_59e93837b2434b288f0b5f9f9eb04e54',3,'c',NULL,CAST('{"prompt":"c"}' AS BLOB));
CREATE TABLE objects (
    position INTEGER PRIMARY KEY AUTOINCREMENT,
    id TEXT NOT NULL UNIQUE,
    kind TEXT NOT NULL,  -- "file" or "batch"
    label TEXT,  -- a file's purpose or a batch's status; null for a deleted file, which may still be a list's cursor
    document BLOB
);
INSERT INTO "objects" VALUES(1,'file-fecc1719126842c7a54d307f2fcbfa06','file','batch',CAST('{"id":"file-fecc1719126842c7a54d307f2fcbfa06","object":"file","bytes":83,"created_at":1798191833,"filename":"in","purpose":"batch","status":"processed"}' AS BLOB));
INSERT INTO "objects" VALUES(2,'batch_59e93837b2434b288f0b5f9f9eb04e54','batch','in_progress',CAST('{"id":"batch_59e93837b2434b288f0b5f9f9eb04e54","object":"batch","endpoint":"/v1/completions","model":"model","input_file_id":"file-fecc1719126842c7a54d307f2fcbfa06","completion_window":"24h","status":"in_progress","output_file_id":null,"error_file_id":null,"errors":null,"created_at":1798191833,"in_progress_at":1798191833,"expires_at":1798278233,"completed_at":null,"expired_at":null,"cancelling_at":null,"cancelled_at":null,"request_counts":{"total":3,"completed":1,"failed":1},"metadata":{"k":"v"}}' AS BLOB));
CREATE INDEX objects_by_label ON objects (kind, label);
CREATE INDEX lines_by_state ON lines (batch, failed);
DELETE FROM "sqlite_sequence";
INSERT INTO "sqlite_sequence" VALUES('objects',3);
INSERT INTO "sqlite_sequence" VALUES('lines',3);
COMMIT;
