<!-- Paimon's Java library, for Paimon.java. The first jar is also its connector for Flink, which runs the compaction job. -->
<project xmlns="http://maven.apache.org/POM/4.0.0">
  <modelVersion>4.0.0</modelVersion>
  <groupId>local</groupId><artifactId>paimon</artifactId><version>1</version>
  <dependencies>
    <dependency>
      <groupId>org.apache.paimon</groupId><artifactId>paimon-flink-2.2</artifactId><version>2.0.0</version>
      <exclusions><exclusion><groupId>*</groupId><artifactId>*</artifactId></exclusion></exclusions>
    </dependency>
    <dependency><groupId>org.apache.hadoop</groupId><artifactId>hadoop-client-api</artifactId><version>3.4.1</version></dependency>
    <dependency><groupId>org.apache.hadoop</groupId><artifactId>hadoop-client-runtime</artifactId><version>3.4.1</version></dependency>
  </dependencies>
</project>
