AWSTemplateFormatVersion: "2010-09-09"
Description: A bucket for tuneloop, a role for its SageMaker jobs, and a policy for whoever runs its flows.

Parameters:
  ImageRepository:
    Type: String
    Default: tuneloop
    AllowedPattern: "[a-z0-9][a-z0-9._/-]*"
    Description: The ECR repository, in this account and region, that holds the training image.
  StagingDays:
    Type: Number
    Default: 45
    MinValue: 8
    Description: How long what is under staging/ is kept. It must outlast your longest job by a week.
  JobsRunInVpc:
    Type: String
    Default: "false"
    AllowedValues: ["false", "true"]
    Description: Whether launch.sagemaker names subnets.

Conditions:
  InVpc: !Equals [!Ref JobsRunInVpc, "true"]

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain
    Properties:
      BucketEncryption:
        ServerSideEncryptionConfiguration:
          - ServerSideEncryptionByDefault: {SSEAlgorithm: AES256}
      OwnershipControls:
        Rules: [{ObjectOwnership: BucketOwnerEnforced}]
      PublicAccessBlockConfiguration:
        BlockPublicAcls: true
        BlockPublicPolicy: true
        IgnorePublicAcls: true
        RestrictPublicBuckets: true
      LifecycleConfiguration:
        Rules:
          - {Id: Staging, Status: Enabled, Prefix: staging/, ExpirationInDays: !Ref StagingDays}
          - Id: KilledUploads
            Status: Enabled
            AbortIncompleteMultipartUpload: {DaysAfterInitiation: 2}

  OnlyOverTls:
    Type: AWS::S3::BucketPolicy
    Properties:
      Bucket: !Ref Bucket
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Deny
            Principal: "*"
            Action: s3:*
            Resource: [!GetAtt Bucket.Arn, !Sub "${Bucket.Arn}/*"]
            Condition:
              Bool: {"aws:SecureTransport": "false"}

  # A job runs a model's code and a user's. It cannot touch what is published, registered or versioned.
  TrainingRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Principal: {Service: sagemaker.amazonaws.com}
            Action: sts:AssumeRole
      Policies:
        - PolicyName: training
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Sid: List
                Effect: Allow
                Action: s3:ListBucket
                Resource: !GetAtt Bucket.Arn
                Condition:
                  StringLike: {"s3:prefix": [staging/*, data/*]}
              - Sid: Read
                Effect: Allow
                Action: s3:GetObject
                Resource: [!Sub "${Bucket.Arn}/staging/*", !Sub "${Bucket.Arn}/data/*"]
              - Sid: Write
                Effect: Allow
                Action: [s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
                Resource: [!Sub "${Bucket.Arn}/staging/jobs/*", !Sub "${Bucket.Arn}/staging/work/*"]
              - Sid: SignInToEcr
                Effect: Allow
                Action: ecr:GetAuthorizationToken
                Resource: "*"
              - Sid: PullTheImage
                Effect: Allow
                Action: [ecr:BatchCheckLayerAvailability, ecr:BatchGetImage, ecr:GetDownloadUrlForLayer]
                Resource: !Sub "arn:${AWS::Partition}:ecr:${AWS::Region}:${AWS::AccountId}:repository/${ImageRepository}"
              - Sid: Log
                Effect: Allow
                Action: [logs:CreateLogGroup, logs:CreateLogStream, logs:DescribeLogStreams, logs:PutLogEvents]
                Resource: !Sub "arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/TrainingJobs:*"
              - Sid: ReportUtilisation
                Effect: Allow
                Action: cloudwatch:PutMetricData
                Resource: "*"
                Condition:
                  StringEquals: {"cloudwatch:namespace": /aws/sagemaker/TrainingJobs}
              - Sid: Secrets
                Effect: Allow
                Action: secretsmanager:GetSecretValue
                Resource: !Sub "arn:${AWS::Partition}:secretsmanager:${AWS::Region}:${AWS::AccountId}:secret:tuneloop/*"
              - !If
                - InVpc
                - Sid: JoinTheVpc
                  Effect: Allow
                  Action:
                    - ec2:CreateNetworkInterface
                    - ec2:CreateNetworkInterfacePermission
                    - ec2:DeleteNetworkInterface
                    - ec2:DeleteNetworkInterfacePermission
                    - ec2:DescribeDhcpOptions
                    - ec2:DescribeNetworkInterfaces
                    - ec2:DescribeSecurityGroups
                    - ec2:DescribeSubnets
                    - ec2:DescribeVpcs
                  Resource: "*"
                - !Ref AWS::NoValue

  FlowPolicy:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      Description: For the user or role that runs tuneloop's flows.
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Sid: List
            Effect: Allow
            Action: s3:ListBucket
            Resource: !GetAtt Bucket.Arn
          - Sid: Read
            Effect: Allow
            Action: s3:GetObject
            Resource: !Sub "${Bucket.Arn}/*"
          - Sid: Write
            Effect: Allow
            Action: [s3:PutObject, s3:AbortMultipartUpload]
            Resource:
              - !Sub "${Bucket.Arn}/dvc/*"
              - !Sub "${Bucket.Arn}/mlflow/*"
              - !Sub "${Bucket.Arn}/models/*"
              - !Sub "${Bucket.Arn}/staging/*"
          - Sid: FreeCheckpoints
            Effect: Allow
            Action: s3:DeleteObject
            Resource: !Sub "${Bucket.Arn}/staging/work/*"
          - Sid: RunJobs
            Effect: Allow
            Action: [sagemaker:AddTags, sagemaker:CreateTrainingJob, sagemaker:DescribeTrainingJob, sagemaker:StopTrainingJob]
            Resource: !Sub "arn:${AWS::Partition}:sagemaker:${AWS::Region}:${AWS::AccountId}:training-job/tuneloop-*"
          - Sid: HandThemTheRole
            Effect: Allow
            Action: iam:PassRole
            Resource: !GetAtt TrainingRole.Arn
            Condition:
              StringEquals: {"iam:PassedToService": sagemaker.amazonaws.com}
          - Sid: ReadTheirLogs
            Effect: Allow
            Action: [logs:DescribeLogStreams, logs:GetLogEvents]
            Resource: !Sub "arn:${AWS::Partition}:logs:${AWS::Region}:${AWS::AccountId}:log-group:/aws/sagemaker/TrainingJobs:*"

Outputs:
  Role:
    Description: For launch.sagemaker.role.
    Value: !GetAtt TrainingRole.Arn
  Staging:
    Description: For launch.sagemaker.staging.
    Value: !Sub "s3://${Bucket}/staging"
  Publish:
    Description: For a pipeline's publish.
    Value: !Sub "s3://${Bucket}/models"
  FlowPolicy:
    Description: Attach this to the user or role that runs the flows.
    Value: !Ref FlowPolicy
